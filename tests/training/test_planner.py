import random
from dataclasses import replace

import pytest
import reference
import tiny
from reference import documents, error

from strop import Job, Plan, UserError
from strop.models.families import architecture
from strop.training import planner
from strop.training.card import Card
from strop.training.memory import estimate

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24, "num_attention_heads": 16}
MODEL = architecture({"model_type": "llama", "vocab_size": 100_000, **SHAPE}, "model")
JOB = Job("model", dtype="bf16")


def card(gib, **facts):
    return Card("card", int(gib * 2**30), (9, 0), triton=True, **facts)


def choose(job, gib, **pins):
    return planner.choose(job, Plan(**pins), MODEL, card(gib), job.batch * job.seq_len)


@pytest.mark.parametrize("seed", range(20))
def test_the_route_fits_each_fallback_is_leaner_and_each_cure_cures(seed):
    rng = random.Random(seed)
    job = replace(JOB, seq_len=2 ** rng.randint(8, 17), batch=rng.randint(1, 40), rank=2 ** rng.randint(2, 8))
    gib, most = rng.choice([3, 4, 6, 16, 80]), job.batch * job.seq_len
    routes, fits = choose(job, gib)
    needs = [sum(estimate(job, MODEL, route, most).values()) for route in routes]
    assert needs == sorted(needs, reverse=True)
    assert fits == (needs[0] <= gib * 2**30)
    for words in [] if fits else map(str.split, planner.cures(job, Plan(), MODEL, card(gib), most)):
        if words[0].startswith("--"):
            changes = {name[2:].replace("-", "_"): value for name, value in zip(words[::2], words[1::2], strict=True)}
            assert choose(replace(job, **changes), gib)[1]


def test_pins_hold_on_every_fallback():
    routes, _ = choose(JOB, 80, micro_batch=3, recompute=5)
    assert {(route.rows, route.recomputed) for route in routes} == {(3, 5)}


def test_a_job_far_too_large_is_refused_with_its_cure():
    with pytest.raises(UserError, match=r"needs about \d\.\d GiB, and has 3\.0 GiB.*fit with --weights nf4\.$"):
        planner.routes(JOB, Plan(memory="3GiB"), MODEL, card(80), 2048)
    with pytest.raises(UserError, match="fit with no plan option pinned"):
        planner.routes(JOB, Plan(micro_batch=16, recompute="none"), MODEL, card(8), 16 * 2048)


def test_unified_memory_gains_nothing_from_the_host():
    routes, _ = planner.choose(JOB, Plan(), MODEL, card(100, unified=True), 2048)
    assert {route.offload for route in routes} == {"none"}


@pytest.mark.parametrize(("family", "changes"), [("qwen3", {}), ("gemma4", tiny.GEMMA_SMALL)])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_the_mlp_in_slices_gives_the_same_gradients(tmp_path, monkeypatch, family, changes, recompute):
    monkeypatch.setattr("strop.models.decoder.SLICE_TOKENS", 16)
    job, batch = Job(tiny.checkpoint(tmp_path, family, **changes), seq_len=64, dtype="fp32"), documents([50, 7])
    whole, sliced = reference.learner(job, Plan()), reference.learner(job, Plan(recompute=recompute, offload="all"))
    assert sliced.gradient(batch).loss == pytest.approx(whole.gradient(batch).loss, abs=1e-5)
    assert error(sliced.trained.gradients, whole.trained.gradients) < 1e-5
    assert sliced.evaluate(batch).loss == pytest.approx(whole.evaluate(batch).loss, abs=1e-5)
