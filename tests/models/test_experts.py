"""Mixtures of experts on the native decoder, held to transformers with PEFT."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import answering
import generating
import jobs
import mixtures
import numpy as np
import peft
import preferring
import pytest
import reference
import runs
import torch
import transformers
from mixtures import FAMILIES
from reference import assert_close, error, sequences
from safetensors.torch import load_file, save_file
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import strop
from strop import Job, Plan, UserError
from strop.corpus.example import sequences_of
from strop.models.backends import backend_of
from strop.models.checkpoint import find
from strop.models.native.backend import NativeBackend
from strop.models.quant.formats import to_frozen
from strop.training.trainer import Trainer

SHORT = sequences([3, 2])  # with ten picks among twelve experts
TREES = sequences_of(preferring.pairs(3))
SPLITS = [{"share": True}, {"share": False, "capacity": 32, "recomputed": 1}, {"share": True, "capacity": 28}]
IDS = torch.arange(40)[None] * 5


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    return lambda family: (
        folder / family if (folder / family).exists() else mixtures.checkpoint(folder / family, family)
    )


def gradients(trainer, expected):
    trained = trainer.model.parameters
    return {key: x for key, x in trained.named(trained.gradients).items() if key in expected}


def on(trainer, **split):
    trainer.resolved, trainer._runner = replace(trainer.planner.choose()[0], **split), None
    return trainer


def transformers_model(folder, weights="bf16"):
    model = reference.whole_model(folder).eval()
    for fused in backend_of(find(str(folder))).architecture.all_linears() if weights != "bf16" else ():
        for matrix in (model.get_parameter(key).data for key in fused.keys):
            matrix = matrix.mT if fused.experts and fused.experts.transposed else matrix
            matrix.copy_(to_frozen(matrix.flatten(0, -2), weights).materialize().view_as(matrix))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_of_adapters(base, family, monkeypatch):
    reference.skip_if_peft_misreads(family)
    monkeypatch.setattr("strop.corpus.forest._MICRO_BATCH_COST", 0)
    trainer = reference.trainer(Job(base(family), dtype="fp32", seq_len=32, rank=3), Plan())
    assert isinstance(trainer.backend, NativeBackend)
    model, stored = reference.peft_model(trainer), {"share": True, "capacity": 28, "supervised": 0.5, "trunk": 32}
    for batch, splits in ((SHORT, SPLITS[:1]), (TREES, [*SPLITS, stored | {"trunk": 0 if "3_5" in family else 32}])):
        loss, expected = reference.backward(model, batch)
        assert any(".experts." in key for key in expected) and expected.keys() == trainer.model.parameters.shapes.keys()
        for split in splits:
            score = on(trainer, **split).gradient(batch)
            assert score.loss == pytest.approx(loss, abs=1e-4)
            assert_close(gradients(trainer, expected), expected, 1e-4, floor=1e-7)
        assert batch is TREES or score.metrics["unused_experts"] >= 2 / 12


@pytest.mark.parametrize("family", FAMILIES)
def test_full_training_has_the_balancing_loss_of_the_whole_step_under_any_plan(tmp_path, family, monkeypatch):
    monkeypatch.setattr("strop.models.native.decoder.SLICE_TOKENS", 8)
    coefficient = 0 if family == "gemma4" else 0.5
    folder = mixtures.checkpoint(tmp_path, family, **{"router_aux_loss_coef": coefficient} if coefficient else {})
    trainer = Trainer(Job(folder, method="full", dtype="fp32", seq_len=32), Plan(), find(str(folder)))
    model, logits, router = reference.whole_model(folder), [], trainer.backend.architecture.experts.router
    for name, module in model.named_modules():
        if name.endswith(router):
            module.register_forward_hook(lambda *x: logits.append(next(y for y in (x[2], *x[2]) if _are_logits(y))))
    total = 0
    for sequence in TREES:
        ids = torch.tensor(sequence.ids, device=model.device)[None]
        labels = ids.masked_fill(~torch.tensor(sequence.loss_mask, device=model.device), -100)
        total += model(ids, labels=labels).loss * sequence.supervised / sum(x.supervised for x in TREES)
    balancing = load_balancing_loss_func(tuple(logits), 12, 2)
    (total + coefficient * balancing).backward()
    expected = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    layers = len(logits) // len(TREES)
    picks = [torch.cat(logits[n::layers]).topk(2).indices.flatten().bincount(minlength=12) for n in range(layers)]
    for split in [*SPLITS, {"offload": "all", "recomputed": 1}]:
        score = on(trainer, **split).gradient(TREES)
        assert score.loss == pytest.approx(total.item(), abs=1e-4)
        assert_close(gradients(trainer, expected), expected, 1e-4, floor=1e-6)
        assert score.metrics.get("balancing_loss", 0) == pytest.approx(balancing.item() if coefficient else 0, rel=1e-4)
        assert score.metrics["expert_imbalance"] == pytest.approx(
            np.mean([(12 * x.max() / x.sum()).item() for x in picks])
        )


def _are_logits(x):
    return isinstance(x, torch.Tensor) and x.shape[-1] == 12 and x.ndim == 2


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("qwen3_moe", "nf4"),
        ("qwen3_5_moe", "bf16"),
        ("gemma4", "bf16"),
        ("gpt_oss", "nf4"),
        ("mixtral", "bf16"),
        ("granitemoe", "figquant"),
    ],
)
def test_a_run_loads_in_peft_generates_and_merges(base, tmp_path, family, weights):
    reference.skip_if_peft_misreads(family)
    options = {"steps": 3, "lr": 0.01, "rank": 2, "dtype": "fp32", "dropout": 0.1, "batch": 4}
    strop.train(Job(base(family), jobs.ROWS, weights=weights, **options), run := tmp_path / "run")
    model = transformers_model(base(family), weights)
    before = model(IDS.to(model.device)).logits
    model = peft.PeftModel.from_pretrained(model, run).eval()
    assert all(x.any() for key, x in model.named_parameters() if "lora_B" in key)
    after = model(IDS.to(model.device)).logits

    asked = generating.requests(4)
    with generating.loaded(run) as generator:
        completions = generator(asked, generating.RULE)
    for request, completion in zip(asked, completions, strict=True):
        expected = generating.logprobs(model, request, completion).max(1)
        assert completion.tokens == expected.indices.tolist()
        assert completion.logprobs == pytest.approx(expected.values.tolist(), abs=1e-4)

    strop.export(run, "merged", tmp_path / "merged")
    assert (
        load_file(tmp_path / "merged/model.safetensors").keys() == load_file(base(family) / "model.safetensors").keys()
    )
    assert (
        error(transformers_model(tmp_path / "merged")(IDS.to(model.device)).logits, after) < 1e-4 < error(before, after)
    )


def test_a_full_run_is_a_checkpoint_of_transformers(base, tmp_path):
    for family in ("mixtral", "granitemoe", "gpt_oss"):
        job = Job(base(family), jobs.ROWS, method="full", steps=1, dtype="fp32", eval_data=jobs.ROWS[:2])
        summary, held_out = strop.train(job, tmp_path / family), strop.corpus.prepare.prepare(job).held_out
        loss, _ = reference.backward(reference.whole_model(tmp_path / family), held_out.sequences([0, 1]))
        assert summary["eval_loss"] == pytest.approx(loss, abs=1e-4)
        assert strop.eval(Job(tmp_path / family, jobs.ROWS[:2]))["loss"] == pytest.approx(loss, abs=1e-4)


def test_mxfp4_trains_as_it_is_and_merges_into_bf16(base, tmp_path):
    packed, unpacked = (shutil.copytree(base("gpt_oss"), tmp_path / name) for name in ("packed", "unpacked"))
    save_file(load_file(packed / "model.safetensors") | mixtures.in_mxfp4(packed), unpacked / "model.safetensors")
    ours, plain = (reference.trainer(Job(x, dtype="fp32", seq_len=32), Plan()) for x in (packed, unpacked))
    assert ours.gradient(TREES).loss == pytest.approx(
        reference.backward(reference.peft_model(plain), TREES)[0], abs=1e-4
    )
    assert ours.model.network.weight_bytes < 0.5 * plain.model.network.weight_bytes

    strop.train(Job(packed, jobs.ROWS, steps=2, lr=0.01, dtype="fp32"), tmp_path / "run")
    assert strop.export(tmp_path / "run", "merged", tmp_path / "merged")["check"]
    truth = peft.PeftModel.from_pretrained(transformers_model(unpacked), tmp_path / "run")
    assert error(*(x(IDS.to(x.device)).logits for x in (transformers_model(tmp_path / "merged"), truth))) < 0.1
    with pytest.raises(UserError, match="is quantised, so --method full cannot"):
        strop.train(Job(packed, jobs.ROWS, method="full"), tmp_path / "full")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]},  # which gives gate and up twice the rank
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
        {"target_modules": ["v_proj"], "target_parameters": ["layers.1.mlp.experts.gate_up_proj"]},
    ],
)
def test_pefts_adapters_load_and_train_on(tmp_path, settings):
    model = mixtures.checkpoint(tmp_path / "base", "qwen3_moe", mlp_only_layers=[])
    adapter = runs.adapter(tmp_path / "adapter", model, **settings)
    job = Job(adapter, jobs.ROWS, steps=1, lr=0.01, dtype="fp32", eval_data=jobs.ROWS[:2])
    summary, held_out = (
        strop.train(job, tmp_path / "run"),
        strop.corpus.prepare.prepare(replace(job, model=model)).held_out,
    )
    for folder, key in ((adapter, "eval_loss_before"), (tmp_path / "run", "eval_loss")):
        loss, _ = reference.backward(
            peft.PeftModel.from_pretrained(transformers_model(model), folder, is_trainable=True),
            held_out.sequences([0, 1]),
        )
        assert summary[key] == pytest.approx(loss, abs=1e-4)


def test_an_adapter_on_the_head_generates_and_merges(base, tmp_path):
    adapter = runs.adapter(tmp_path / "adapter", base("qwen3_moe"), target_modules=["q_proj", "lm_head"])
    assert strop.export(adapter, "merged", tmp_path / "merged")["check"]
    first, second = (strop.chat(each, "Hello", max_tokens=6, dtype="fp32") for each in (adapter, tmp_path / "merged"))
    assert first["answer"] == second["answer"]


def test_the_text_only_class_does_not_load_a_multimodal_runs_experts_as_nothing(base, tmp_path):
    strop.train(Job(base("qwen3_5_moe"), jobs.ROWS, steps=1, dtype="fp32"), tmp_path)
    with pytest.raises(ValueError, match="target"):
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base("qwen3_5_moe")), tmp_path)


def test_routers_stay_frozen(base, tmp_path):
    adapter = runs.adapter(tmp_path / "adapter", base("mixtral"), target_modules=[], target_parameters=["gate.weight"])
    with pytest.raises(UserError, match=r"adapts the router .*Merge"):
        strop.train(Job(adapter, jobs.ROWS), tmp_path / "run")
    with pytest.raises(UserError, match="--targets gate is the router"):
        strop.plan(Job(base("mixtral"), targets="gate"), gpu=("h100",))


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("attn+mlp", {"q_proj", "down_proj", "experts.gate_up_proj", "experts.down_proj"}),
        ("q_proj,down_proj", {"q_proj", "down_proj"}),
        ("experts", {"experts.gate_up_proj", "experts.down_proj"}),
        ("experts.down_proj", {"experts.down_proj"}),
    ],
)
def test_targets(base, tmp_path, targets, expected):
    strop.train(Job(base("qwen3_moe"), jobs.ROWS, targets=targets, steps=1), tmp_path)
    stored = set(json.loads((tmp_path / "run.json").read_bytes())["job"]["targets"])
    assert stored - {"k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"} == expected
    reference.skip_if_peft_misreads("qwen3_moe")
    loaded = peft.PeftModel.from_pretrained(transformers_model(base("qwen3_moe")), tmp_path)
    assert peft.get_peft_model_state_dict(loaded).keys() == jobs.adapter(tmp_path).keys()


def test_quantize_counts_the_experts(base):
    result = strop.quantize(Job(base("gpt_oss"), jobs.ROWS), ["nf4", "fp8"], 20)
    model = backend_of(find(str(base("gpt_oss")))).architecture
    assert result["quantized_parameters"] == sum(model.layer_sizes)
    assert [int(row["bits_per_weight"]) for row in result["rows"]] == [4, 14]  # FP8 leaves experts alone


def test_grpo_samples_from_the_experts_that_it_trains(base, tmp_path):
    job = replace(answering.job(tmp_path, steps=3, weights="nf4"), model=base("qwen3_5_moe"))
    strop.train(job, tmp_path / "run")
    assert max(line["logprob_gap"] for line in jobs.metrics(tmp_path / "run")) < 1e-4


@pytest.mark.parametrize(
    ("shape", "memory", "options"),
    [
        ("qwen3_30b_a3b", "24GiB", {"weights": "nf4", "rank": 8, "optimizer": "adamw8bit", "seq_len": 4096}),
        ("gpt_oss_20b", "16GiB", {"rank": 8, "optimizer": "adamw8bit"}),
        ("qwen35_35b_a3b", "32GiB", {"weights": "nf4", "rank": 8, "optimizer": "adamw8bit"}),
        ("gemma4_26b_a4b", "24GiB", {"weights": "nf4", "rank": 8, "optimizer": "adamw8bit"}),
    ],
)
def test_real_shapes_are_planned_within_their_memory(shared, shape, memory, options):
    job = Job(shared / f"shapes/{shape}.json", batch=4, **options)
    planned, config = strop.plan(job, plan=Plan(memory=memory), gpu=("h100",)), find(job.model, bare=True).config
    with torch.device("meta"):
        config.pop("quantization_config", None)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    assert planned["fits"] and 0 <= planned["parameters"] - model.num_parameters() <= 48  # Gemma's scales are buffers


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"weights": "nf4"}, {"method": "full"}], ids=str)
def test_on_a_gpu_gradients_are_within_twice_the_error_of_the_plain_forms(tmp_path, family, options):
    """Each token takes every expert, so that rounding changes no choice. The kernels' own tests route unevenly."""
    own = {key: 4 for key in FAMILIES[family] if "experts" in key}
    model = mixtures.checkpoint(tmp_path, family, torch.bfloat16, hidden_size=256, initializer_range=0.04, **own)
    job, batch = Job(model, seq_len=256, **options), sequences_of(preferring.pairs(8, system=100, longest=70))

    def of(job, **plan):
        trainer = reference.trainer(job, Plan(**plan))
        trainer.gradient(batch)
        return trainer.model.parameters.gradients

    truth = of(replace(job, dtype="fp32"))
    allowed = 2 * error(of(job, eager=True), truth)
    for plan in ({"share": "prefixes"}, {"share": "none", "micro_batch": 2, "recompute": 1}):
        assert error(of(job, **plan), truth) <= allowed


@pytest.mark.slow
def test_on_real_weights_the_loss_is_transformers_and_training_lowers_it(tmp_path):
    name, rows = "ibm-granite/granite-3.1-1b-a400m-instruct", Path(__file__).parents[2] / "examples/ferry.jsonl"
    job = Job(name, rows, batch=4, steps=4, lr=1e-3, rank=4, holdout=0.2, dtype="fp32")
    summary, held_out = strop.train(job, tmp_path), strop.corpus.prepare.prepare(job).held_out
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    model.model.norm.requires_grad_()
    loss, _ = reference.backward(model, held_out.sequences(range(len(held_out))))
    assert summary["eval_loss_before"] == pytest.approx(loss, abs=1e-4) and summary["eval_loss"] < 0.9 * loss
