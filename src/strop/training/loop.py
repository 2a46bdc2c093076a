"""The training loop."""

import json
from pathlib import Path
from typing import Any

from strop.corpus.order import step_examples
from strop.corpus.prepare import Prepared
from strop.corpus.store import Examples
from strop.training.card import peak_bytes
from strop.training.folder import METRICS
from strop.training.learner import Learner
from strop.training.progress import Progress, say
from strop.training.schedule import rate
from strop.training.stopwatch import Stopwatch

_SLICE = 512  # held-out examples that are in memory at a time


def fit(learner: Learner, data: Prepared, steps: int, folder: Path, watch: Stopwatch) -> dict[str, Any]:
    job, device = learner.job, learner.card.device
    before = held_out_loss(learner, data.held_out)
    watch.lap("evaluating")
    progress, tokens = Progress(steps, lambda: peak_bytes(device)), 0
    with open(folder / METRICS, "w", buffering=1) as metrics:
        for step in range(1, steps + 1):
            documents = data.train.documents(step_examples(len(data.train), job.batch, job.seed, step))
            score = learner.step(documents, lr := rate(job, step, steps))
            seconds = watch.lap("steps")
            tokens += score.tokens
            line = {"step": step, "loss": score.loss, "lr": lr, "grad_norm": score.grad_norm}
            line |= {"accuracy": score.accuracy, "tokens": score.tokens, "tokens_per_second": score.tokens / seconds}
            metrics.write(json.dumps(line) + "\n")
            progress.show(step, score.loss, score.tokens, seconds)
    after = held_out_loss(learner, data.held_out)
    watch.lap("evaluating")
    return {
        "steps": steps,
        "loss": score.loss,
        "eval_loss_before": before,
        "eval_loss": after,
        "tokens": tokens,
        "tokens_per_second": tokens / watch.parts["steps"],
        "peak_bytes": peak_bytes(device),
    }


def held_out_loss(learner: Learner, examples: Examples | None) -> float | None:
    if examples is None:
        return None
    indices = range(len(examples))
    scores = [learner.evaluate(examples.documents(indices[start : start + _SLICE])) for start in indices[::_SLICE]]
    loss = sum(score.loss * score.supervised for score in scores) / sum(score.supervised for score in scores)
    say(f"held-out loss {loss:.4f} at step {learner.steps}")
    return loss
