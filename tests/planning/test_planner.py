import random
from dataclasses import replace

import pytest
import reference
import tiny
from reference import error, sequences

from strop import Job, Plan, UserError
from strop.models.backends import backend_of
from strop.models.checkpoint import Checkpoint
from strop.planning.memory import estimate, mlp_tokens, on_host
from strop.planning.planner import Planner
from strop.planning.rates import from_sheet, likely_rates
from strop.planning.speed import step_seconds
from strop.runtime.hardware import Hardware

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 16}
BACKEND = backend_of(Checkpoint("model", {"model_type": "llama", "vocab_size": 100_000, **SHAPE}))
JOB = Job("model", dtype="bf16")


def hardware(gib, **facts):
    return Hardware("card", int(gib * 2**30), (9, 0), triton=True, **facts)


def planner(job, gpu, **pins):
    return Planner(job, Plan(**pins), BACKEND, gpu, job.batch * job.seq_len)


def choose(job, gib, **pins):
    return planner(job, hardware(gib), **pins).choose()


def resolved_plans(job, gib, **pins):
    return list(planner(job, hardware(gib), **pins).resolved_plans())


@pytest.mark.parametrize("seed", range(20))
def test_the_route_fits_each_fallback_is_leaner_and_each_cure_cures(seed):
    rng = random.Random(seed)
    job = replace(JOB, seq_len=2 ** rng.randint(8, 17), batch=rng.randint(1, 40), rank=2 ** rng.randint(2, 8))
    gib = rng.choice([3, 4, 6, 16, 80])
    resolved, fits = choose(job, gib)
    needs = [sum(estimate(job, BACKEND, each).values()) for each in (resolved_plans(job, gib) if fits else [resolved])]
    assert needs == sorted(needs, reverse=True)
    assert fits == (needs[0] <= gib * 2**30)
    for words in [] if fits else map(str.split, planner(job, hardware(gib)).cures()):
        if words[0] == "--gpus":
            assert planner(job, hardware(gib, count=int(words[1]))).choose()[1]
        elif words[0].startswith("--"):
            changes = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
            assert choose(replace(job, **changes), gib)[1]


def test_pins_hold_on_every_fallback():
    assert {
        (resolved.micro_batch, resolved.recomputed) for resolved in resolved_plans(JOB, 80, micro_batch=3, recompute=5)
    } == {(3, 5)}


@pytest.mark.parametrize("seed", range(8))
def test_no_pinned_plan_that_fits_is_predicted_to_be_much_faster(seed):
    rng = random.Random(seed)
    job, gib = replace(JOB, weights="nf4", seq_len=2 ** rng.randint(8, 11), batch=8), rng.choice([3, 4, 6, 12])
    step = sequences([job.seq_len] * job.batch)
    pinned = [choose(job, gib, micro_batch=rows, recompute=n) for rows in (1, 2, 4, 8) for n in range(0, 25, 2)]
    ours, *others = (
        step_seconds(job, BACKEND, resolved, likely_rates(hardware(gib)), step)
        for resolved, fits in [choose(job, gib), *pinned]
        if fits
    )
    assert ours <= 1.05 * min(others)


@pytest.mark.parametrize(("rank", "inputs"), [(16, 2048), (128, 2048 + 8192)])
def test_an_mlp_keeps_its_inputs_for_adapters_alone_and_the_gates_output_only_for_a_large_one(rank, inputs):
    resolved, _ = choose(job := replace(JOB, rank=rank), 80, micro_batch=1)
    whole, bare = (estimate(replace(job, targets=t), BACKEND, resolved)["activations"] for t in ("all", "attn"))
    assert whole - bare == pytest.approx(24 * inputs * JOB.seq_len * 2, rel=0.05)


def test_short_rows_are_recomputed_in_large_passes():
    resolved, _ = choose(replace(JOB, weights="nf4", seq_len=512, batch=16), 3.2)
    assert resolved.recomputed and resolved.micro_batch > 1


def test_a_pass_that_recomputes_has_graphs_only_if_it_would_wait_on_python():
    pins = [(1, 0, "none"), (8, 0, "none"), (1, 9, "none"), (1, 9, "embeddings"), (8, 9, "none"), (1, 9, "all")]
    found = (choose(JOB, 80, micro_batch=rows, recompute=n or "none", offload=offload)[0] for rows, n, offload in pins)
    assert [resolved.graphs for resolved in found] == [True] * 4 + [False, True]


def test_the_last_resort_has_no_graphs():
    *_, with_graphs, leanest = resolved_plans(JOB, 80, micro_batch=1, recompute="all", offload="all")
    assert with_graphs.graphs and leanest == replace(with_graphs, graphs=False)


@pytest.mark.parametrize("seed", range(8))
def test_unless_memory_is_given_the_micro_batch_is_the_smallest_that_is_nearly_the_fastest(seed):
    rng = random.Random(seed)
    job = replace(JOB, weights=rng.choice(["bf16", "nf4"]), seq_len=2 ** rng.randint(10, 12), batch=8)

    def seconds(resolved):
        return step_seconds(job, BACKEND, resolved, likely_rates(hardware(80)), sequences([job.seq_len] * job.batch))

    (lean, _), (fastest, _) = choose(job, 80), choose(job, 80, memory="80GiB")
    assert fastest.capacity == min(16384, 8 * job.seq_len)
    assert (lean.recomputed, lean.offload) == (0, "none")
    assert seconds(lean) <= 1.02 * seconds(fastest) < seconds(choose(job, 80, micro_batch=lean.micro_batch // 2)[0])


def test_a_route_that_counts_on_slices_of_the_mlp_has_no_graphs_which_would_not_slice():
    resolved, _ = choose(replace(JOB, seq_len=16384, batch=1), 80, recompute="none", offload="all")
    assert mlp_tokens(resolved, 16384) < 16384 and not resolved.graphs


def test_graphs_of_many_sizes_are_counted_outside_the_allocator():
    resolved = replace(choose(JOB, 80, micro_batch=2)[0], capacity=3000)
    sizes = {resolved.padded([tokens]) for tokens in range(2, 3001)}
    assert resolved.graph_count == len(sizes) == 36
    full_rows, mixed = (estimate(job, BACKEND, resolved) for job in (JOB, replace(JOB, data="rows.jsonl")))
    assert [part for part in mixed if mixed[part] > full_rows[part]] == ["context"]


@pytest.mark.parametrize(
    ("name", "capability", "sheet"),
    [
        ("NVIDIA L4", (8, 9), "l4"),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9), "6000-ada"),
        ("NVIDIA RTX 5000 Ada Generation", (8, 9), "l40s"),
        ("NVIDIA GeForce RTX 3060", (8, 6), "3090"),
        ("NVIDIA A100-SXM4-80GB", (8, 0), "a100"),
        ("NVIDIA H100 80GB HBM3", (9, 0), "h100"),
        ("NVIDIA H100 PCIe", (9, 0), "h100-pcie"),
    ],
)
def test_a_card_is_planned_by_its_sheet_or_its_generation(name, capability, sheet):
    assert likely_rates(Hardware(name, 2**34, capability)) == from_sheet(sheet)[1]


def test_a_job_far_too_large_is_refused_with_its_cure():
    with pytest.raises(
        UserError, match=r"needs about \d\.\d GiB, and has 3\.0 GiB.*fit with --weights nf4, or --gpus 8\.$"
    ):
        resolved_plans(replace(JOB, batch=1), 80, memory="3GiB")
    with pytest.raises(UserError, match="fit with no plan option pinned"):
        resolved_plans(replace(JOB, batch=16), 8, micro_batch=16, recompute="none")


def test_unified_memory_gains_nothing_from_the_host():
    found = planner(JOB, hardware(100, unified=True)).resolved_plans()
    assert {resolved.offload for resolved in found} == {"none"}


@pytest.mark.parametrize(("family", "changes"), [("qwen3", {}), ("gemma4", tiny.GEMMA_SMALL)])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_the_mlp_in_slices_gives_the_same_gradients(tmp_path, monkeypatch, family, changes, recompute):
    monkeypatch.setattr("strop.models.native.decoder.SLICE_TOKENS", 16)
    job, batch = Job(tiny.checkpoint(tmp_path, family, **changes), seq_len=64, dtype="fp32"), sequences([50, 7])
    whole, sliced = reference.trainer(job, Plan()), reference.trainer(job, Plan(recompute=recompute, offload="all"))
    assert sliced.gradient(batch).loss == pytest.approx(whole.gradient(batch).loss, abs=1e-5)
    assert error(sliced.model.parameters.gradients, whole.model.parameters.gradients) < 1e-5
    assert sliced.evaluate(batch).loss == pytest.approx(whole.evaluate(batch).loss, abs=1e-5)


def test_offloading_stays_within_the_hosts_memory():
    job = replace(JOB, weights="nf4", seq_len=2**17, batch=1)

    def planned(host_gib, **pins):
        return planner(job, hardware(16, host_memory=host_gib * 2**30), **pins).choose()

    resolved, fits = planned(64)
    assert (resolved.offload, fits) == ("all", True)
    assert on_host(job, BACKEND.architecture, resolved) == 2 * 2048 * (resolved.recomputed * job.seq_len + 100_000)
    resolved, fits = planned(8)
    assert not fits
    assert on_host(job, BACKEND.architecture, resolved) <= 8 * 2**30
    with pytest.raises(UserError, match=r"--offload all needs 12\.4 GiB of host memory, and 8\.0 GiB is free"):
        planned(8, offload="all", recompute="all")
