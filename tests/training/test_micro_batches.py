"""The tuned path as a whole."""

import gc
from dataclasses import replace
from functools import partial
from unittest import mock

import forms  # noqa: F401 (mends the interpreter's FP8)
import mixtures
import numpy as np
import pytest
import reference
import tiny
import torch
from forests import random_sequences
from reference import assert_close, error, sequences

from strop import Job, Plan
from strop.corpus.example import TokenSequence
from strop.job.resolved import ResolvedPlan
from strop.kernels import fp8_rows, linear
from strop.kernels.layout import Layout
from strop.planning.planner import Planner
from strop.runtime.hardware import Hardware
from strop.training.graphs import Graphs

WIDE = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 3, "initializer_range": 0.03}
MODELS = {
    "llama": {"num_attention_heads": 8, "head_dim": 64},
    "mistral": {"num_attention_heads": 8, "head_dim": 64, "sliding_window": 100},
    "qwen2": {"num_attention_heads": 8, "head_dim": 64, "tie_word_embeddings": True},
    "qwen3": {"num_attention_heads": 4, "head_dim": 128},
    # With the widths of Gemma 4 E2B and Qwen3.5 4B.
    "gemma4": tiny.GEMMA_SMALL
    | {"hidden_size": 1536, "intermediate_size": 6144, "hidden_size_per_layer_input": 256, "sliding_window": 100}
    | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512},
    "qwen3_5": tiny.QWEN35
    | {"hidden_size": 2560, "intermediate_size": 9216, "num_attention_heads": 16, "num_key_value_heads": 4}
    | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
}


def wide_job(folder, family, **options):
    model = tiny.checkpoint(folder, family, torch.bfloat16, **WIDE | MODELS[family])
    return Job(model, seq_len=256, batch=8, **options)


def gradients(trainer, batch):
    return trainer.gradient(batch).loss, trainer.model.parameters.named(trainer.model.parameters.gradients.clone())


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("family", "changes", "recompute", "folded"),
    [
        ("qwen3", {}, "none", 2 * (4 + 4)),
        ("qwen3", {}, "all", 2 * (4 + 3 + 3)),  # recomputation skips the last matmul
        ("gemma4", tiny.GEMMA_SMALL, 4, None),
        ("qwen3_5", tiny.QWEN35, "none", None),
    ],
)
def test_interpreted_kernels_give_pefts_gradients(tmp_path, monkeypatch, family, changes, recompute, folded):
    take, taken = linear.take_padded, []
    monkeypatch.setattr(linear, "take_padded", lambda x: taken.append(take(x)) or taken[-1])

    job = Job(tiny.checkpoint(tmp_path, family, **changes), seq_len=32, dtype="fp32")
    trainer, batch = reference.trainer(job, Plan(recompute=recompute)), sequences([11, 2])
    loss, truth = reference.backward(reference.peft_model(trainer), batch)
    our_loss, ours = gradients(trainer, batch)
    assert our_loss == pytest.approx(loss, abs=1e-4)
    assert error(ours, truth) < 1e-4
    if folded:
        assert [buffer is not None for buffer in taken] == [True] * folded


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("family", "changes", "longest"),
    [
        ("qwen3", {}, 12),
        ("qwen3_5", tiny.QWEN35, 40),
        pytest.param("gemma4", tiny.GEMMA_SMALL, 12, marks=pytest.mark.slow),
    ],
)
def test_interpreted_kernels_give_pefts_gradients_on_trees(tmp_path, monkeypatch, family, changes, longest):
    monkeypatch.setattr("strop.corpus.forest._MICRO_BATCH_COST", 0)
    trainer = reference.trainer(Job(tiny.checkpoint(tmp_path, family, **changes), seq_len=64, dtype="fp32"), Plan())
    ids = np.arange(longest)
    batch = [TokenSequence(np.r_[ids[:-n], [99] * 3], np.arange(longest + 3 - n) > 5) for n in (3, 4, 7)]
    stored = {} if family == "qwen3_5" else {"trunk": 64, "capacity": longest + 3}
    trainer.resolved = replace(trainer.resolved, share=True, supervised=0.5, **stored)
    assert_close(gradients(trainer, batch)[1], reference.backward(reference.peft_model(trainer), batch)[1], 1e-4)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("family", "changes", "method", "supervised"),
    [
        ("qwen3", {}, "lora", 1.0),
        ("gemma4", tiny.GEMMA_SMALL, "lora", 0.5),
        pytest.param("qwen3", {}, "full", 0.5, marks=pytest.mark.slow),
        pytest.param("gemma4", tiny.GEMMA_SMALL, "full", 0.5, marks=pytest.mark.slow),
        pytest.param("gpt_oss", mixtures.FAMILIES["gpt_oss"], "lora", 0.5, marks=pytest.mark.slow),
        pytest.param(
            "granitemoe",
            mixtures.FAMILIES["granitemoe"] | {"router_aux_loss_coef": 1.0},
            "full",
            1.0,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_replayed_graphs_give_the_gradients_of_launched_kernels(
    tmp_path, monkeypatch, family, changes, method, supervised
):
    from recorded import graphs_on_the_cpu

    graphs_on_the_cpu(monkeypatch)
    monkeypatch.setattr(ResolvedPlan, "padded", lambda self, lengths: -(-sum(lengths) // 4) * 4)
    job = Job(tiny.checkpoint(tmp_path, family, **changes), method=method, seq_len=16, batch=1, dtype="fp32")
    trainer, plain = reference.trainer(job, Plan(share="prefixes")), reference.trainer(job, Plan())
    plain.resolved = replace(plain.resolved, eager=True, attention="plain")
    trainer.resolved = replace(trainer.resolved, graphs=True, supervised=supervised)
    trainer.warm_up()
    trainer._runner.graphs = Graphs(trainer.model, trainer.resolved)
    for lengths in ([9, 6], [7]):  # the second is shorter, and has as many supervised tokens after padding
        batch = [TokenSequence(np.r_[:3, 20 + n : 17 + 2 * n], np.arange(n) > n - 3) for n in lengths]
        trainer.warm_up([batch])
        assert_close(gradients(trainer, batch)[1], gradients(plain, batch)[1], 1e-4)
    assert sum(len(part.pairs) for part in trainer._runner.graphs.parts.values()) == 2 + (family == "gemma4")


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("family", "changes"), [pytest.param("gemma4", tiny.GEMMA_SMALL, marks=pytest.mark.slow), ("qwen3_5", tiny.QWEN35)]
)
def test_interpreted_kernels_give_the_gradient_of_every_weight(tmp_path, monkeypatch, family, changes):
    monkeypatch.setattr("strop.models.native.decoder.SLICE_TOKENS", 8)
    job = Job(tiny.checkpoint(tmp_path, family, **changes), method="full", seq_len=32, dtype="fp32")
    batch = sequences([11, 2])
    _, truth = reference.backward(reference.whole_model(job.model), batch)
    _, ours = gradients(reference.trainer(job, Plan(recompute=1, offload="all")), batch)
    assert_close({key: ours[key] for key in truth}, truth, 1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "alone"),
    [("qwen3", {}, 4), pytest.param("gemma4", tiny.GEMMA_SMALL, None, marks=pytest.mark.slow)],
)
def test_interpreted_fp8_is_the_plain_form_and_mostly_rounded_in_passing(tmp_path, request, family, changes, alone):
    job, batch = Job(tiny.checkpoint(tmp_path, family, **changes), seq_len=32, dtype="fp32"), sequences([4, 2])
    exact, plain = (gradients(reference.trainer(replace(job, weights=w), Plan()), batch) for w in ("bf16", "fp8"))
    request.getfixturevalue("interpreted")
    with mock.patch.object(fp8_rows, "launch", wraps=fp8_rows.launch) as launches:
        loss, ours = gradients(reference.trainer(replace(job, weights="fp8"), Plan()), batch)
    assert loss == pytest.approx(plain[0], abs=1e-3)
    assert error(ours, plain[1]) < error(plain[1], exact[1]) / 10 < 0.05
    if alone:  # attention's output in each layer, its input's gradient in the second, and the last layer's output's
        assert [call.args[0] for call in launches.call_args_list].count(fp8_rows._to_fp8) == alone


def test_the_upcoming_step_is_laid_out_once_and_only_for_itself(tmp_path):
    job = Job(tiny.checkpoint(tmp_path, "qwen3"), seq_len=32, dtype="fp32")
    trainer, (first, second, other) = reference.trainer(job, Plan()), (sequences([20, 9], seed=n) for n in range(3))
    alone = [trainer.gradient(batch).loss for batch in (second, other)]
    trainer.upcoming = second.copy
    for batch, loss, layouts in ((second, alone[0], 1), (other, alone[1], 2)):
        trainer.gradient(first)
        with mock.patch.object(Layout, "of", wraps=Layout.of) as laid_out:
            assert trainer.gradient(batch).loss == loss
        assert laid_out.call_count == layouts  # with that of the next


def test_fp8_tensor_cores_round_the_heads_backward_pass_and_no_loss(tmp_path):
    job = Job(tiny.checkpoint(tmp_path, "qwen3", vocab_size=272), seq_len=32, dtype="fp32", weights="fp8")
    trainer, rounded, batch = reference.trainer(job, Plan()), reference.trainer(job, Plan()), sequences([30, 9])
    rounded.resolved = replace(rounded.resolved, fp8_head=True)
    assert rounded.gradient(batch).loss == trainer.gradient(batch).loss
    assert 1e-3 < error(gradients(rounded, batch)[1], gradients(trainer, batch)[1]) < 0.2

    def planned(capability, **options):
        gpu = Hardware("GPU", 2**34, capability, triton=True)
        return Planner(replace(job, dtype="bf16", **options), Plan(), trainer.backend, gpu, 64).choose()[0].fp8_head

    assert planned((8, 9)) and not planned((8, 0)) and not planned((9, 0), weights="nf4")


@pytest.fixture
def graphed(tmp_path, monkeypatch, interpreted, request):
    """A trainer with one graph, of 16 rows. Its captures pause as often as they may."""
    from recorded import graphs_on_the_cpu

    graphs_on_the_cpu(monkeypatch)
    monkeypatch.setattr(ResolvedPlan, "padded", lambda self, lengths: -(-sum(lengths) // 4) * 4)
    monkeypatch.setattr("strop.kernels.piecewise._MIN_LAUNCHES", 20)
    family, changes = getattr(request, "param", ("qwen3", {}))
    job = Job(tiny.checkpoint(tmp_path, family, **changes), seq_len=16, batch=1, dtype="fp32")
    trainer = reference.trainer(job, Plan())
    trainer.resolved = replace(trainer.resolved, graphs=True)
    trainer.warm_up()
    trainer._runner.graphs = Graphs(trainer.model, trainer.resolved)
    trainer.warm_up([sequences([9, 7])])
    return trainer


def sizes_of(trainer):
    return sorted(rows for part in trainer._runner.graphs.parts.values() for rows, *_ in part.pairs)


@pytest.mark.parametrize("graphed", [("qwen3_5", tiny.QWEN35)], indirect=True)  # which saves the layout's table
def test_a_new_size_runs_in_a_larger_graph_until_its_own_is_captured_between_steps(graphed):
    batch, seen = sequences([5, 2]), []
    _, truth = reference.backward(reference.peft_model(graphed), batch)
    while seen.count([8, 16]) < 2:
        assert_close(gradients(graphed, batch)[1], truth, 1e-4)
        assert gc.isenabled() and len(seen) < 8
        seen.append(sizes_of(graphed))
    assert seen[0] == [16]


def test_a_size_that_cannot_wait_ends_a_paused_capture(graphed):
    graphed.gradient(sequences([9]))
    assert not (paused := graphed._runner.graphs._capture).done
    _, truth = reference.backward(reference.peft_model(graphed), batch := sequences([3]))
    assert_close(gradients(graphed, batch)[1], truth, 1e-4)
    assert sizes_of(graphed) == [4, 16] and paused.done


def test_a_paused_capture_ends_with_its_runner(graphed):
    graphed.gradient(sequences([9]))
    assert not (paused := graphed._runner.graphs._capture).done
    graphed._runner = None
    gc.collect()
    assert paused.done


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
@pytest.mark.parametrize("plan", [Plan(), Plan(recompute="all", offload="all")], ids=["whole", "offloaded"])
def test_a_graph_that_is_captured_between_steps_gives_the_same_gradients(tmp_path, family, plan):
    job, batch = wide_job(tmp_path, family), sequences([200, 256, 250, 131])
    trainer, at_once = reference.trainer(job, plan), reference.trainer(job, Plan())
    at_once.warm_up([batch])
    _, truth = gradients(at_once, batch)
    for _ in range(40):
        assert error(gradients(trainer, batch)[1], truth) < 0.02
    assert sizes_of(trainer) == sizes_of(at_once) == [896, 2048]


@pytest.mark.parametrize("family", ["qwen3", "phi3"])
def test_held_out_loss_in_fp8_rounds_the_weights_alone(tmp_path, family):
    job = Job(tiny.checkpoint(tmp_path, family, pad_token_id=0), seq_len=32, dtype="fp32", weights="fp8")
    trainer, batch = reference.trainer(job, Plan()), sequences([30, 9])
    with mock.patch("strop.kernels.linear.fp8_inputs_enabled", lambda: False):
        on_rounded_weights = trainer.gradient(batch).loss
    assert trainer.evaluate(batch).loss == pytest.approx(on_rounded_weights, abs=1e-6)
    assert abs(trainer.gradient(batch).loss - on_rounded_weights) > 1e-5


@pytest.mark.gpu
def test_held_out_loss_in_fp8_passes_by_the_graphs(tmp_path):
    trainer, batch = reference.trainer(wide_job(tmp_path, "qwen3", weights="fp8"), Plan()), sequences([200, 56])
    trainer.warm_up([batch])
    in_training = trainer.gradient(batch).loss
    assert trainer._runner.graphs
    assert abs(trainer.evaluate(batch).loss - in_training) > 0
    assert trainer.gradient(batch).loss == in_training


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma4", "qwen3_5"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_fp8_on_the_gpu_is_within_twice_the_error_of_its_emulation(tmp_path, family, method):
    job, batch = wide_job(tmp_path, family, method=method, weights="fp8"), sequences([200, 3, 256, 77, 131])
    _, truth = gradients(reference.trainer(replace(job, dtype="fp32", weights="bf16"), Plan()), batch)
    _, emulated = gradients(reference.trainer(replace(job, dtype="fp32"), Plan()), batch)
    assert 0 < error(emulated, truth) < 0.5
    for plan in (Plan(), Plan(micro_batch=1, recompute="all"), Plan(eager=True)):
        assert error(gradients(reference.trainer(job, plan), batch)[1], truth) <= 2 * error(emulated, truth), plan


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_every_plan_is_within_twice_the_error_of_plain_bf16(tmp_path, family, method):
    job = wide_job(tmp_path, family, method=method)
    graphs_by_plan = {
        Plan(): True,
        Plan(micro_batch=1): True,
        Plan(micro_batch=2, attention="triton"): True,
        Plan(recompute=1, attention="plain"): False,
        Plan(micro_batch=2, recompute=3): True,
        Plan(micro_batch=3, recompute="all", offload="all"): True,
        Plan(eager=True): False,
    }
    build = partial(reference.whole_model, job.model)
    if method == "lora":
        build = partial(reference.peft_model, reference.trainer(job, Plan()))
    exact, plain = build(torch.float32), build(torch.bfloat16)
    batches = [sequences([200, 3, 256, 77, 130]), sequences([256] * 4, seed=1), sequences([40], seed=2)]
    truths = [reference.backward(exact, batch) for batch in batches]
    plains = [reference.backward(plain, batch) for batch in batches]
    # A mean loss can be right by luck, so bf16's error in it is taken sequence by sequence.
    alone = [[sequence] for batch in batches for sequence in batch]
    loss_error = np.abs([reference.backward(plain, one)[0] - reference.backward(exact, one)[0] for one in alone]).max()
    assert np.isfinite(loss_error)
    for plan, graphs in graphs_by_plan.items():
        trainer = reference.trainer(job, plan)
        assert trainer.resolved.graphs == graphs
        for batch, (loss, truth), (_, of_plain) in zip(batches, truths, plains, strict=True):
            assert trainer.evaluate(batch).loss == pytest.approx(loss, abs=2 * loss_error), trainer.plan
            our_loss, ours = gradients(trainer, batch)
            assert our_loss == pytest.approx(loss, abs=2 * loss_error), trainer.plan
            assert error({key: ours[key] for key in truth}, truth) <= 2 * error(of_plain, truth), trainer.plan


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"method": method}) for family in ("mistral", "gemma4", "qwen3_5") for method in ("lora", "full")),
        *(("qwen3", {"weights": weights}) for weights in ("bf16", "nf4", "fp8")),
    ],
    ids=str,
)
def test_trees_are_within_twice_the_error_of_the_plain_forms_on_separate_sequences(tmp_path, family, options):
    job = wide_job(tmp_path, family, **options)
    batches = [random_sequences(np.random.default_rng(seed), 8, 256, trunk=150 * seed) for seed in (0, 1)]
    exact, plain = (reference.trainer(each, Plan(eager=True)) for each in (replace(job, dtype="fp32"), job))
    truths = [gradients(exact, batch)[1] for batch in batches]
    allowed = [2 * error(gradients(plain, batch)[1], truth) for batch, truth in zip(batches, truths, strict=True)]
    ways = [({}, {}), ({}, {"supervised": 0.5}), ({"micro_batch": 2, "recompute": 3}, {"supervised": 0.5})]
    if family != "qwen3_5":
        ways.append(({"micro_batch": 1, "recompute": 1}, {"supervised": 0.5, "trunk": 256, "graphs": False}))
    for pins, fields in ways:
        trainer = reference.trainer(job, Plan(share="prefixes", **pins))
        assert trainer.resolved.graphs == (family != "qwen3_5")
        trainer.resolved = replace(trainer.resolved, **fields)
        with mock.patch("strop.corpus.forest._MICRO_BATCH_COST", 1):
            for batch, truth, bound in zip(batches, truths, allowed, strict=True):
                assert error(gradients(trainer, batch)[1], truth) <= bound, trainer.resolved


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"weights": "nf4"}, {"dtype": "fp16"}, {"rank": 128}, {"dropout": 0.2}], ids=str)
def test_other_jobs_are_within_twice_the_error_of_the_plain_forms(tmp_path, options):
    job, batch = wide_job(tmp_path, "qwen3", **options), sequences([200, 3, 256, 77, 130])

    def of(job, **plan):
        trainer = reference.trainer(job, Plan(**plan))
        trainer.gradient(batch)
        return trainer.model.parameters.gradients / trainer.state_dict()["loss_scale"].item()

    truth = of(replace(job, dtype="fp32"))
    allowed = 2 * error(of(job, eager=True), truth)
    assert allowed < 0.1
    assert error(of(job), truth) <= allowed
    assert error(of(job, recompute="all"), truth) <= allowed


@pytest.mark.gpu
def test_running_out_of_memory_in_a_capture_loses_nothing(tmp_path, monkeypatch, caplog):
    job, batch = replace(wide_job(tmp_path, "gemma4"), seq_len=2048), sequences([2048, 1500, 900] * 3)
    _, truth = gradients(reference.trainer(replace(job, dtype="fp32"), Plan(micro_batch=1)), batch)
    _, plain = gradients(reference.trainer(job, Plan(micro_batch=1, eager=True)), batch)
    gc.collect()
    torch.cuda.empty_cache()
    monkeypatch.setattr(Planner, "budget", 2**40)  # so that only the allocator knows
    trainer = reference.trainer(job, Plan(memory=f"{torch.cuda.memory_reserved() / 2**30 + 5:.1f}GiB"))
    assert trainer.resolved.graphs
    assert error(gradients(trainer, batch)[1], truth) <= 2 * error(plain, truth)
    assert "Memory ran out" in caplog.text


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_a_new_mask(tmp_path):
    trainer, batch = reference.trainer(wide_job(tmp_path, "qwen3", dropout=0.2), Plan()), sequences([200, 56])
    trainer.warm_up([batch])
    assert len({trainer.step(batch, 0.0).loss for _ in range(4)}) == 4
    assert trainer._runner.graphs
    assert trainer.evaluate(batch).loss == trainer.evaluate(batch).loss
