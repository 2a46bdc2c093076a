import io
import json

import pytest
import runs
import tiny
import torch
import transformers

import strop
from strop.cli.main import main
from strop.workflows.shipping.trained import trained


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.checkpoint(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize(
    ("family", "weights", "shape"),
    [
        ("llama", "bf16", {}),
        ("llama", "nf4", {"tie_word_embeddings": True}),
        ("qwen2", "nf4", {}),
        ("qwen3", "figquant", {}),
        ("mistral", "nf4", {"sliding_window": 8}),
        ("gpt2", "bf16", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_run_answers_as_peft_does_on_the_weights_it_was_trained_on(tmp_path, family, weights, shape):
    base = tiny.checkpoint(tmp_path / "base", family, **shape)
    run = runs.adapter(tmp_path / "run", base, {"weights": weights, "dtype": "fp32"})
    expected, ids = runs.reference(run, weights), torch.arange(40)[None]
    with trained(str(run)).loaded() as model:
        torch.testing.assert_close(model(ids.to(model.device)).logits.cpu(), expected(ids).logits, atol=1e-4, rtol=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    assert strop.chat(run, "Hello", max_tokens=12)["answer"] == runs.greedy(expected, [user("Hello")], 12, tokenizer)


def test_lines_of_input_are_the_turns_of_one_conversation(base, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n\nTwo\n"))
    assert main(["chat", str(base), "--system", "Be brief", "--max-tokens", "6", "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["turns"]
    history = [
        {"role": "system", "content": "Be brief"},
        user("One"),
        {"role": "assistant", "content": first["answer"]},
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert second["answer"] == runs.greedy(model, [*history, user("Two")], 6)
    assert (second["stopped"], second["tokens"]) == (False, 6)
