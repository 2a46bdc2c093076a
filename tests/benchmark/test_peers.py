import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import reference
import tiny
import torch

from strop import Job, Plan
from strop.benchmark import batches, peer_mixers
from strop.benchmark.arms import Sweep, arms
from strop.benchmark.peer_models import _targets, import_peer
from strop.benchmark.peers import Peer
from strop.models.backends import backend_of
from strop.models.checkpoint import find
from strop.training.trainer import Trainer

# On a CPU, bitsandbytes expands rows of fewer than 64 weights wrongly.
FAMILIES = {"gemm": tiny.GEMMA_SMALL | {"hidden_size_per_layer_input": 64}, "qwen": tiny.QWEN35}
STEPS = [reference.sequences([9, 30, 17, 30, 4], seed=1), reference.sequences([32, 32, 32], seed=2)]


@pytest.mark.parametrize("engine", ["hf", "hf:packing=padded", "hf:recompute=all:targets=attn", "hf:weights=nf4"])
def test_hf_takes_the_steps_that_strop_takes(small_job, engine):
    job = Job(small_job.model, rank=4, seq_len=32, dtype="fp32", clip=0.5, weight_decay=0.1, seed=3)
    (arm,) = arms(job, Plan(micro_batch=2), Sweep(engine=(engine,)))
    take_the_same_steps(arm)


def take_the_same_steps(arm):
    import_peer(arm, checkpoint := find(arm.job.model))
    peer, trainer = Peer(arm, checkpoint), Trainer(arm.job, Plan(), checkpoint)
    assert sorted(peer.adapted) == sorted(trainer.model.parameters.by_projection)
    for sequences in STEPS:
        theirs, ours = peer.step(sequences, 1e-3), trainer.step(sequences, 1e-3)
        assert (theirs.loss, theirs.grad_norm) == pytest.approx((ours.loss, ours.grad_norm), rel=1e-4)
        assert (theirs.tokens, theirs.supervised) == (ours.tokens, ours.supervised)
    assert peer.evaluate(STEPS[0]).loss == pytest.approx(trainer.evaluate(STEPS[0]).loss, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        ("gemma4", "hf:weights=nf4"),
        ("gemma4_text", "hf:packing=masked:targets=layers.1.mlp.up_proj"),
        ("gemma4_text", "hf:recompute=all"),
        ("qwen3_5", "hf:targets=layers.0.linear_attn.in_proj_qkv"),
        ("qwen3_5_text", "hf"),
    ],
)
def test_and_so_on_gemma_and_qwen(tmp_path, family, engine):
    job = Job(tiny.checkpoint(tmp_path, family, **FAMILIES[family[:4]]), ["rows"], rank=4, seq_len=32, dtype="fp32")
    (arm,) = arms(job, Plan(micro_batch=2), Sweep(engine=(engine,)))
    take_the_same_steps(arm)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_varlen_attention_is_that_of_a_mask(tmp_path, family):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    model = tiny.checkpoint(tmp_path, family, **FAMILIES.get(family[:4], {}))
    job = Job(model, ["rows"], rank=4, seq_len=32, dtype="bf16")
    both = [Peer(arm, find(job.model)) for arm in arms(job, Plan(), Sweep(engine=("hf", "hf:packing=masked")))]
    for sequences in STEPS:
        varlen, masked = (peer.step(sequences, 0) for peer in both)
        assert (varlen.loss, varlen.grad_norm) == pytest.approx((masked.loss, masked.grad_norm), rel=0.02)


def test_unsloth_is_given_no_targets_for_full_training(small_job):
    architecture = backend_of(find(small_job.model)).architecture
    assert _targets(Job(small_job.model, method="full"), architecture, with_tower=False) == {"target_modules": []}


def test_batches_keep_to_their_capacity():
    assert [batch["input_ids"].shape for batch in batches.padded(STEPS[0], 64)] == [(2, 30), (3, 17)]
    assert [lengths for _, lengths in batches.packed(STEPS[0], 64)] == [[30, 30, 4], [17, 9]]


def test_the_compiler_leaves_the_choice_of_delta_rule_alone(monkeypatch):
    for name in ("fla", "fla.modules", "fla.modules.causal_conv1d", "fla.ops", "fla.ops.common"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    modeling = SimpleNamespace(torch_chunk_gated_delta_rule=lambda x: x + torch.compiler.is_compiling())
    peer_mixers.use_fla(modeling, 128)
    assert torch.compile(lambda x: modeling.torch_chunk_gated_delta_rule(x + 1), backend="eager")(torch.zeros(())) == 1
