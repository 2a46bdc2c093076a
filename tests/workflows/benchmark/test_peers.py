import pytest
import reference
import torch

from strop import Job, Plan
from strop.models.checkpoint import find
from strop.training.learner import Learner
from strop.workflows.benchmark import batches
from strop.workflows.benchmark.arms import Sweep, arms
from strop.workflows.benchmark.peers import Peer

STEPS = [reference.documents([9, 30, 17, 30, 4], seed=1), reference.documents([32, 32, 32], seed=2)]


@pytest.mark.parametrize("engine", ["hf", "hf:packing=padded", "hf:recompute=all:targets=attn", "hf:weights=nf4"])
def test_hf_takes_the_steps_that_strop_takes(small_job, engine):
    job = Job(small_job.model, rank=4, seq_len=32, dtype="fp32", clip=0.5, weight_decay=0.1, seed=3)
    (arm,) = arms(job, Plan(micro_batch=2), Sweep(engine=(engine,)))
    peer, learner = Peer(arm, find(job.model)), Learner(arm.job, Plan(), find(job.model))
    assert peer.adapted == list(learner.trained.by_projection)
    for documents in STEPS:
        theirs, ours = peer.step(documents, 1e-3), learner.step(documents, 1e-3)
        assert (theirs.loss, theirs.grad_norm) == pytest.approx((ours.loss, ours.grad_norm), rel=1e-4)
        assert (theirs.tokens, theirs.supervised) == (ours.tokens, ours.supervised)
    assert peer.evaluate(STEPS[0]).loss == pytest.approx(learner.evaluate(STEPS[0]).loss, rel=1e-4)


@pytest.mark.gpu
def test_packing_without_a_mask_leaks_nothing(small_job):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere or later")
    job = Job(small_job.model, small_job.data, rank=4, seq_len=32, dtype="bf16")
    both = arms(job, Plan(), Sweep(engine=("hf", "hf:packing=padded")))
    packed, padded = (Peer(arm, find(job.model)).step(STEPS[0], 0) for arm in both)
    assert (packed.loss, packed.grad_norm) == pytest.approx((padded.loss, padded.grad_norm), rel=0.02)


def test_batches_keep_to_their_capacity():
    assert [batch["input_ids"].shape for batch in batches.padded(STEPS[0], 64)] == [(2, 30), (3, 17)]
    assert [lengths for _, lengths in batches.packed(STEPS[0], 64)] == [[30, 30, 4], [17, 9]]
