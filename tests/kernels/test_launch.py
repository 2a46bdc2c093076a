import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import strop

# The most shared memory that a block may have, in KiB, by compute capability.
CARDS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99, 121: 99}


def python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(Path(strop.__file__).parents[1]), **variables}
    return subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.parametrize("card", [c if c == 86 else pytest.param(c, marks=pytest.mark.slow) for c in CARDS])
def test_every_kernel_compiles_within_the_cards_shared_memory(card):
    pytest.importorskip("triton")
    compiled = json.loads(python(Path(__file__).with_name("compile_for.py"), str(card), TRITON_INTERPRET="0"))
    assert len(compiled) >= (57 if card >= 80 else 20)
    assert [(name, shared) for name, shared in compiled if shared > CARDS[card] * 1024] == []


def test_training_imports_without_triton_and_leaves_slow_libraries_alone():
    code = "import sys; sys.modules['triton'] = None; import strop.training.learner; print(*sys.modules)"
    assert not {"transformers", "peft", "torch._dynamo", "sympy"} & set(python("-c", code).decode().split())
