"""--method full, held to transformers."""

import json
import math
from dataclasses import replace
from pathlib import Path

import jobs
import pytest
import reference
import tiny
import torch
from reference import assert_close, error, sequences
from safetensors.torch import load_file

import strop
from strop import Job, Plan, UserError
from strop.cli.main import main
from strop.models.checkpoint import find
from strop.training.trainer import Trainer

MODELS = {
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "mistral-padded": ("mistral", {"sliding_window": 9, "pad_token_id": 7}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gemma4-small": ("gemma4", tiny.GEMMA_SMALL),
    "gemma4-large": ("gemma4_text", tiny.GEMMA_LARGE),
    "qwen3.5": ("qwen3_5", tiny.QWEN35),
    "gpt2": ("gpt2", dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)),
    "qwen3-moe": (
        "qwen3_moe",
        {"hidden_act": "relu", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "phi-biased-head": ("phi", {}),
}
SEQUENCES = sequences([40, 2, 17, 64, 23], vocabulary=16)  # so that the padding tokens occur


def full_job(folder, name, **options):
    family, changes = MODELS[name]
    return Job(tiny.checkpoint(folder, family, **changes), method="full", **{"seq_len": 64, "dtype": "fp32"} | options)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    job = full_job(folder / "model", "qwen3", seq_len=96, batch=4, steps=6, lr=3e-3, holdout=0.2, save_every=2)
    return replace(job, data=jobs.write_rows(folder / "rows.jsonl"))


def weights(run):
    return load_file(Path(run, "model.safetensors"))


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_are_those_of_transformers_on_any_plan(tmp_path, name):
    job = full_job(tmp_path, name)
    loss, truth = reference.backward(reference.whole_model(job.model), SEQUENCES)
    for plan in (Plan(micro_batch=1), Plan(micro_batch=3, recompute="all")):
        trainer = Trainer(job, plan, find(job.model))
        assert trainer.gradient(SEQUENCES).loss == pytest.approx(loss, abs=1e-4)
        ours = trainer.model.parameters.named(trainer.model.parameters.gradients)
        assert not any(ours[key].any() for key in ours.keys() - truth.keys())
        floor = 1e-7 * max(x.norm() for x in truth.values())  # a key's bias has a gradient of zero, but for rounding
        assert_close({key: ours[key] for key in truth}, truth, 1e-4, floor)


def test_steps_are_torchs_and_decay_spares_norms_and_embeddings(job):
    trainer, model = Trainer(replace(job, weight_decay=2.0), Plan(), find(job.model)), reference.whole_model(job.model)
    trained = dict(model.named_parameters())
    groups = [[x for key, x in trained.items() if ("_proj" in key) == decayed] for decayed in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 2.0}, {"params": groups[1]}], 1e-2, weight_decay=0
    )
    for step in range(3):
        reference.backward(model, batch := sequences([30, 12, 50], seed=step))
        torch.nn.utils.clip_grad_norm_(trained.values(), 1)
        optimizer.step()
        trainer.step(batch, 1e-2)
    assert_close(trainer.model.parameters.named(), trained, 1e-3)


def test_updates_too_small_for_bf16_add_up(job):
    trainer = Trainer(replace(job, dtype="bf16"), Plan(), find(job.model))
    read = trainer.model.parameters.published()["model.norm.weight"]
    before = read.clone()
    for _ in range(30):
        trainer.step(SEQUENCES[2:3], 4e-4)  # a tenth of the gap between two bf16 values near 1
    assert read.dtype == torch.bfloat16
    assert ((read - before).abs() > 0).float().mean() > 0.8


@pytest.mark.parametrize("name", ["llama-tied-biased", "gemma4-small", "qwen3.5", "gpt2", "qwen3-moe"])
def test_the_run_is_a_transformers_checkpoint(job, tmp_path, name):
    job = replace(job, model=full_job(tmp_path / "model", name).model, steps=2, holdout=0, eval_data=job.data)
    summary = strop.train(job, tmp_path / "run")
    model = reference.whole_model(tmp_path / "run")
    examples = strop.corpus.prepare.prepare(job).held_out
    loss, _ = reference.backward(model, examples.sequences(range(len(examples))))
    assert loss == pytest.approx(summary["eval_loss"], abs=1e-4)
    assert loss < summary["eval_loss_before"] - 0.1
    before, after = weights(job.model), weights(tmp_path / "run")
    assert all(torch.equal(after[key], x) for key, x in before.items() if "vis" in key)
    assert (tmp_path / "run/tokenizer.json").exists()


@pytest.mark.parametrize("name", ["qwen2", "gemma4-small", "qwen3.5", "gpt2"])
def test_a_config_alone_starts_from_seeded_weights_and_learns(job, tmp_path, name):
    family, changes = MODELS[name]
    folder = tiny.checkpoint(tmp_path / "model", family, **changes | {"initializer_range": 0.02})
    job = replace(job, model=folder / "config.json", tokenizer=folder, lr=1e-2)
    summary = strop.train(job, tmp_path / "run")
    assert summary["eval_loss_before"] == pytest.approx(math.log(272), abs=0.3)
    assert summary["eval_loss"] < 4
    assert reference.whole_model(tmp_path / "run").dtype == torch.float32
    first, again, other = (
        Trainer(replace(job, seed=n), Plan(), find(job.model, True)).model.parameters.values for n in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert error(other, first) > 0
    assert str(tmp_path) not in (tmp_path / "run/README.md").read_text()


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16", "optimizer": "adamw8bit"}, {"weights": "fp8"}], ids=str)
def test_a_resumed_run_is_an_unbroken_one(job, tmp_path, monkeypatch, options):
    job = replace(job, **options)
    strop.train(job, tmp_path / "unbroken")
    monkeypatch.setattr("strop.training.saving._MAX_COPIED_BYTES", 0)
    strop.train(job, jobs.stopped(job, tmp_path / "run", 3), resume=True)
    assert error(weights(tmp_path / "run"), weights(tmp_path / "unbroken")) <= 1e-3 * torch.cuda.is_available()
    assert jobs.metrics(tmp_path / "run")[-1]["step"] == 6
    with pytest.raises(UserError, match="already holds a run"):
        strop.train(job, tmp_path / "run")


def test_a_run_is_a_model_to_adapt_chat_with_and_push(job, tmp_path, hub, capsys):
    after = strop.train(job, run := tmp_path / "run")["eval_loss"]
    adapted = strop.train(replace(job, model=run, method="lora", steps=1), tmp_path / "adapted")
    assert adapted["eval_loss_before"] == pytest.approx(after, abs=1e-4)
    assert main(["chat", str(run), "--prompt", "Say 3.", "--max-tokens", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)
    assert {"model.safetensors", "config.json", "job.yaml"} <= set(strop.push(run, "me/whole")["files"])
    with pytest.raises(UserError, match="is an adapter, and --method full trains a whole model"):
        strop.train(replace(job, model=tmp_path / "adapted"), tmp_path / "again")


def test_fp8_rounds_the_steps_matmuls_and_nothing_of_the_run(job, tmp_path):
    exact, rounded = (strop.train(replace(job, weights=name), tmp_path / name) for name in ("bf16", "fp8"))
    assert rounded["eval_loss_before"] == exact["eval_loss_before"]
    assert exact["eval_loss"] != rounded["eval_loss"] < rounded["eval_loss_before"] / 2
    adapted = strop.train(replace(job, model=tmp_path / "fp8", method="lora", steps=1), tmp_path / "adapted")
    assert adapted["eval_loss_before"] == pytest.approx(rounded["eval_loss"], abs=1e-4)
    scored = (strop.eval(Job(tmp_path / "fp8", job.data, **x), base=False) for x in ({}, {"weights": "bf16"}))
    assert len({each["loss"] for each in scored}) == 1


def test_fp8_moves_the_gradient_as_far_as_it_does_that_of_adapters(job):
    def moved(method):
        exact, rounded = (reference.trainer(replace(job, method=method, weights=w), Plan()) for w in ("bf16", "fp8"))
        for trainer in (exact, rounded):
            trainer.gradient(SEQUENCES)
        return error(rounded.model.parameters.gradients, exact.model.parameters.gradients)

    assert moved("full") == pytest.approx(moved("lora"), rel=0.1)  # since the same matmuls are rounded


def test_fp8_is_refused_where_transformers_has_the_trained_layers(tmp_path):
    with pytest.raises(UserError, match=r"trained layers have no FP8\. Leave --weights out"):
        reference.trainer(full_job(tmp_path, "gpt2", weights="fp8"), Plan())


def test_what_needs_frozen_weights_is_refused_or_named(job, tmp_path, caplog):
    with pytest.raises(UserError, match="--weights nf4 is for frozen weights"):
        replace(job, weights="nf4")
    with pytest.raises(UserError, match="trains the embeddings, so they stay on the GPU"):
        strop.train(job, tmp_path, plan=Plan(offload="embeddings"))
    with pytest.raises(UserError, match="only plan, bench and train --method full take one"):
        strop.train(replace(job, model=f"{job.model}/config.json", method="lora"), tmp_path)
    strop.train(replace(job, dropout=0.1, steps=1), tmp_path)
    assert "has no use for --dropout" in caplog.text


def test_the_rate_follows_the_method(job):
    job = replace(job, lr=None)
    rates = [
        each.peak_rate for each in (replace(job, method="lora"), job, replace(job, model=f"{job.model}/config.json"))
    ]
    assert rates == [2e-4, 2e-5, 4e-4]


def test_the_rate_holds_when_the_config_is_deleted_during_the_run(job, tmp_path):
    (config := tmp_path / "shape.json").write_text(Path(job.model, "config.json").read_text())
    scratch = replace(job, model=config, tokenizer=job.model, lr=None, schedule="constant", steps=3)
    with jobs.during_step(1, config.unlink):
        strop.train(scratch, tmp_path / "run")
    assert [line["lr"] for line in jobs.metrics(tmp_path / "run")] == [4e-4] * 3
