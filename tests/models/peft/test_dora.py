from dataclasses import replace

import generating
import jobs
import mixtures
import pytest
import reference
import runs
import tiny
import torch
from reference import assert_close, error

import strop
from strop import Job, Plan, UserError
from strop.corpus.prepare import prepare

BATCH = reference.sequences([9, 20, 5])
IDS = torch.arange(20)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.checkpoint(tmp_path_factory.mktemp("base"), "qwen2")


@pytest.mark.parametrize(
    ("family", "targets", "recompute"),
    [
        ("qwen2", "all", "none"),
        ("qwen2", "q_proj,v_proj,down_proj", "all"),
        ("gpt2", "all", "none"),
        ("olmo", "all", "none"),  # which clamps q, k and v in place
    ],
)
def test_loss_and_gradients_are_pefts(tmp_path, family, targets, recompute):
    shapes = {"gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0), "olmo": {"clip_qkv": 1.0}}
    shape = shapes.get(family, {})
    job = Job(tiny.checkpoint(tmp_path, family, **shape), method="dora", dtype="fp32", seq_len=32, targets=targets)
    trainer = reference.trainer(job, Plan(recompute=recompute))
    loss, expected = reference.backward(reference.peft_model(trainer), BATCH)
    assert trainer.gradient(BATCH).loss == pytest.approx(loss, abs=1e-4)
    parameters = trainer.model.parameters
    assert_close(parameters.named(parameters.gradients), expected, 1e-4)


@pytest.mark.parametrize("weights", ["bf16", "nf4"])
def test_a_run_starts_as_its_base_loads_in_peft_generates_and_merges(base, tmp_path, weights):
    job = Job(base, jobs.ROWS, weights=weights, dtype="fp32", steps=3, lr=0.02, rank=2, eval_data=jobs.ROWS[:2])
    summary = strop.train(replace(job, method="dora"), run := tmp_path / "run")
    assert summary["eval_loss_before"] == pytest.approx(strop.eval(job)["loss"], abs=1e-5)
    model, held_out = runs.reference(run, weights), prepare(job).held_out.sequences([0, 1])
    loss, _ = reference.backward(model.requires_grad_(), held_out)
    assert summary["eval_loss"] == pytest.approx(loss, abs=1e-4)

    asked = generating.requests(3)
    with generating.loaded(run) as generator:
        for request, completion in zip(asked, generator(asked, generating.RULE), strict=True):
            expected = generating.logprobs(model, request, completion).max(1).values
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    strop.export(run, "merged", tmp_path / "merged")
    assert error(reference.whole_model(tmp_path / "merged").cpu()(IDS).logits, model(IDS).logits) < 1e-4


def test_pefts_adapter_trains_on_as_dora(base, tmp_path):
    adapter = runs.adapter(tmp_path / "adapter", base, use_dora=True)
    job = Job(adapter, jobs.ROWS, steps=1, dtype="fp32", eval_data=jobs.ROWS[:2])
    loss, _ = reference.backward(runs.reference(adapter).requires_grad_(), prepare(job).held_out.sequences([0, 1]))
    assert strop.train(job, tmp_path / "run")["eval_loss_before"] == pytest.approx(loss, abs=1e-4)
    assert any("magnitude" in key for key in jobs.adapter(tmp_path / "run"))
    with pytest.raises(UserError, match="an adapter with --method dora"):
        strop.train(job, tmp_path / "other", _asked=["method"])


def test_sampling_follows_the_magnitudes_as_they_train(base, tmp_path):
    options = {"objective": "grpo", "max_tokens": 4, "samples": 4, "batch": 2, "steps": 3, "lr": 0.05}
    reward = lambda completion_ids: [ids[0] % 2 for ids in completion_ids]  # noqa: E731
    strop.train(Job(base, jobs.ROWS, method="dora", dtype="fp32", reward=reward, **options), tmp_path)
    assert max(line["logprob_gap"] for line in jobs.metrics(tmp_path)) < 1e-4


def test_experts_are_refused_and_attention_beside_them_is_not(tmp_path):
    job = Job(mixtures.checkpoint(tmp_path / "base", "mixtral"), jobs.ROWS, method="dora", steps=1)
    with pytest.raises(UserError, match="dora cannot adapt experts"):
        strop.plan(job, gpu=("h100",))
    strop.train(replace(job, targets="attn"), tmp_path / "run")
    assert strop.train(replace(job, model=tmp_path / "run"), tmp_path / "further")["steps"] == 1
