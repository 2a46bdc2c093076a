"""One row of `bench`: the real training step of one arm, timed."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from strop.benchmark.arms import BITLM_ENGINES, Arm, Timing
from strop.benchmark.grpo_peer import GrpoPeer
from strop.benchmark.limit import needed_operations
from strop.benchmark.peers import Peer
from strop.benchmark.trl_peers import TrlPeer, peer_class
from strop.corpus.batches import Unanswered, batch_source, sample
from strop.corpus.example import Example, total_tokens
from strop.job import Job
from strop.job.objectives import WITH_REFERENCE
from strop.models.backends import backend_of
from strop.models.checkpoint import Checkpoint
from strop.models.peft.targets import adapted as adapted_modules
from strop.models.peft.targets import short_names
from strop.runtime.hardware import clock, peak_bytes, peak_host_bytes
from strop.training.sampling import Sampled, rewards_of
from strop.training.scorer import Score
from strop.training.trainer import Trainer


def time_arm(arm: Arm, checkpoint: Checkpoint, timing: Timing, take_gpu: Callable[[], None]) -> dict[str, Any]:
    if arm.engine not in ("strop", *BITLM_ENGINES):
        peer_class(arm, checkpoint)
    shape = backend_of(checkpoint).architecture
    source = batch_source(arm.job, shape.vocab_size)
    steps = [source.batch(step + 1) for step in range(timing.untimed + timing.timed)]
    take_gpu()

    start = time.perf_counter()
    engine = loaded(arm, checkpoint, steps)
    if isinstance(engine, Trainer):
        adapted, trainable = adapted_modules(engine.job, shape), engine.model.parameters.count
        own: dict[str, Any] = {"weight_bytes": engine.model.network.weight_bytes, "master_weights": "fp32"}
    else:
        adapted, trainable = engine.adapted, sum(parameter.numel() for parameter in engine.trained)
        own = {"weight_bytes": engine.weight_bytes, "master_weights": engine.master_weights}
        own["tuning"] = asdict(engine.tuning)
    device, rate = engine.hardware.device, arm.job.peak_rate
    marks, scores, ahead = [clock(device)], list[Score](), None
    if arm.job.method == "full" and arm.job.objective in WITH_REFERENCE:
        ahead = _score_references(engine, steps)
    if isinstance(engine, Trainer):  # a few steps would meet few sizes twice, and so say nothing of a run
        engine.warm_up(steps)
    sampling, waits, decoding = list[float](), [0.0], getattr(engine, "decoding", None)
    if isinstance(engine, Trainer) and engine.model.tower and engine.resolved.image_tokens:
        decoding = engine.model.tower.decoding

    def ended(examples: list[Example], score: Score) -> None:
        marks.append(clock(device))
        waits.append(decoding.waited if decoding else 0.0)
        steps[len(scores)] = examples
        scores.append(score)

    if isinstance(engine, GrpoPeer):
        engine.train(len(steps), ended)
    else:
        sampled = None
        if isinstance(engine, Trainer) and isinstance(source, Unanswered):
            sampled = Sampled(engine, source, rewards_of(source))
        for number, examples in enumerate(steps, 1):
            if isinstance(engine, Trainer):
                forget(engine)
            known = number < len(steps) and not sampled
            engine.upcoming = steps[number].copy if known else partial(source.upcoming, number + 1)
            batch = sampled.batch(number) if sampled else examples
            sampling.append(time.perf_counter() - marks[-1])
            ended(batch, engine.step(batch, rate))

    seconds = np.diff(marks)[timing.untimed :]
    tokens = np.array([score.tokens for score in scores[timing.untimed :]])
    operations = np.array([needed_operations(arm.job, shape, step) for step in steps[timing.untimed :]], float)
    pairs = np.array([sum(len(example.desirable) == 2 for example in step) for step in steps[timing.untimed :]])
    is_online = isinstance(source, Unanswered)
    low, median, high = np.percentile(seconds, [0, 50, 100]).tolist()
    return own | {
        "dtype": engine.job.dtype,
        "plan": asdict(engine.plan),
        "tokens_per_second": float(np.median(tokens / seconds)),
        "pairs_per_second": float(np.median(pairs / seconds)) if pairs.any() else None,
        "total_tokens_per_second": float(tokens.sum() / seconds.sum()),
        "operations_per_second": float(np.median(operations / seconds)),
        "tokens_per_step": float(tokens.mean()),
        "step_seconds": {"median": median, "minimum": low, "maximum": high, "spread": (high - low) / median},
        "sampling_seconds": float(np.median(sampling[timing.untimed :])) if is_online and sampling else None,
        "decoding_wait_share": float(np.diff(waits)[timing.untimed :].sum() / seconds.sum()) if decoding else None,
        "load_seconds": marks[0] - start,
        "first_step_seconds": marks[1] - marks[0] - (ahead or 0),
        "reference_seconds": ahead,
        "first_loss": scores[0].loss,
        "first_grad_norm": scores[0].grad_norm,
        "loss": scores[-1].loss,
        "losses": [round(score.loss, 5) for score in scores],
        "adapted_modules": short_names(adapted),
        "adapted_count": len(adapted),
        "parameters": shape.parameters,
        "trainable_parameters": trainable,
        "trainable_share": trainable / (shape.parameters + trainable) if adapted else 1.0,
        "peak_bytes": peak_bytes(device),
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
        "peak_host_bytes": peak_host_bytes(),
    }


def forget(trainer: Trainer) -> None:
    """So that the next step runs an adapter's reference and the vision tower, as in a first epoch, on any examples."""
    if trainer.model.tower:
        trainer.model.tower.forget()
    if trainer.reference and trainer.job.method != "full":
        trainer.reference.known.clear()


def _score_references(engine: Trainer | Peer, steps: list[list[Example]]) -> float:
    """The seconds for a whole model's reference, which comes before the first step."""
    assert isinstance(engine, Trainer | TrlPeer)
    if isinstance(engine, Trainer):
        engine.warm_up()
    start = clock(engine.hardware.device)
    for examples in steps:
        engine.score_reference(examples)
    return clock(engine.hardware.device) - start


def loaded(arm: Arm, checkpoint: Checkpoint, steps: list[list[Example]]) -> Trainer | Peer:
    if arm.engine in BITLM_ENGINES:
        from strop.benchmark.bitlm_peers import BitPeer  # which imports the compiler: seconds

        return BitPeer(arm, checkpoint)
    if arm.engine != "strop":
        return peer_class(arm, checkpoint)(arm, checkpoint)
    most, some = max(map(total_tokens, steps)), sample(batch_source(arm.job, 1))
    return Trainer(arm.job, arm.plan, checkpoint, most, sample=some)


def first_steps(job: Job, vocab_size: int, count: int) -> list[list[Example]]:
    source = batch_source(job, vocab_size)
    return [source.batch(step + 1) for step in range(count)]
