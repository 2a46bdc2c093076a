"""The training loop."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from strop.corpus.batches import BatchSource
from strop.corpus.example import Example, supervised_tokens
from strop.job import RunError, UserError
from strop.job.errors import CallbackFailed, OutOfMemory, RankLost, RewardFailed
from strop.job.objectives import ONLINE
from strop.runs.checkpoints import TrainState
from strop.runtime.hardware import peak_bytes
from strop.runtime.progress import Progress, printable, say
from strop.runtime.signals import deferred
from strop.runtime.stopwatch import Stopwatch
from strop.training.callbacks import Answer, Callback, Event
from strop.training.saving import NonWriter, Saver
from strop.training.schedule import evaluation_interval, rate
from strop.training.scorer import Scorer
from strop.training.trainer import Trainer


def fit(
    trainer: Trainer,
    source: BatchSource,
    state: TrainState,
    saver: Saver | NonWriter,
    callbacks: Sequence[Callback],
    watch: Stopwatch,
    answer: Answer,
) -> int | None:
    """Take the steps that are left, or until a callback stops them. If a signal does, save and return its number."""
    job, group, steps = trainer.job, trainer.group, source.steps
    every = evaluation_interval(job, steps)

    def emit(kind: Any, metrics: dict[str, Any]) -> None:
        event = Event(kind, trainer.steps, metrics, state, answer)
        for callback in callbacks:
            callback(event)
        state.stopped_early = bool(group.largest(state.stopped_early)) and trainer.steps < steps

    def evaluate(line: dict[str, Any]) -> None:
        if source.held_out is None:
            return
        metrics = held_out_metrics(trainer, source)
        state.held_out[str(trainer.steps)], state.evaluation_due = metrics["eval_loss"], False
        try:
            emit("evaluation", metrics)
        finally:
            line |= metrics
        watch.lap("evaluating")

    def evaluate_late() -> None:
        if str(trainer.steps) not in state.held_out:
            evaluate(late := dict[str, Any]())
            if late:
                saver.amend(late)

    def save(quietly: bool = False) -> None:
        state.peak_bytes = max(state.peak_bytes, peak_bytes(trainer.hardware.device))
        saver.save(state)
        watch.lap("saving")
        if not quietly:
            emit("save", logged := dict[str, Any]())
            if logged:
                saver.amend(logged)

    # The checkpoints of strop 0.1.0 do not say whether an evaluation was due.
    at_a_save = not every and job.save_every and trainer.steps % job.save_every == 0
    if state.evaluation_due or trainer.steps in (0, steps) or at_a_save:
        evaluate_late()
    with deferred(quiet=group.rank > 0) as signals:

        def stopping() -> int:
            """The signal, if any process has had one."""
            return group.largest(next(iter(signals), 0))

        try:
            while trainer.steps < steps and not (state.stopped_early and trainer.steps):
                batch = source.batch(step := trainer.steps + 1)
                trainer.upcoming = partial(source.upcoming, step + 1) if step < steps else tuple
                line = _step(trainer, batch, rate(job, step, steps), state, watch)
                try:
                    due = bool(group.largest(saver.due(step)))
                    state.evaluation_due = (step % every == 0 if every else due) or step == steps
                    emit("step", line)
                    state.evaluation_due |= state.stopped_early
                    if state.evaluation_due and not stopping():  # whoever sent the signal may not wait long
                        evaluate(line)
                finally:
                    saver.note({"step": step} | line)
                stop, last = stopping(), step == steps or state.stopped_early
                if (due or stop or last) and "eval_loss" not in line:
                    _check_update(trainer, batch, whole=last)
                if due or (every and not last and state.lowest == step):
                    save()
                if stop:
                    break
        except (OutOfMemory, RankLost, RewardFailed, CallbackFailed, UserError) as error:
            # The steps so far are sound, so they are kept. Saving a sharded state takes every process.
            if isinstance(error, UserError) or not trainer.sharded_state:
                save(quietly=isinstance(error, CallbackFailed))
                saver.wait()
            raise
        saver.wait()
        if signal := stopping():
            save()
            saver.wait()
            return signal
    if state.stopped_early:
        evaluate_late()
        say(f"stopped early, after step {trainer.steps} of {steps}")
    return None


def _step(trainer: Trainer, batch: Sequence[Example], lr: float, state: TrainState, watch: Stopwatch) -> dict[str, Any]:
    score = trainer.step(batch, lr)
    state.loss, state.tokens = score.loss, state.tokens + score.tokens
    state.shared_tokens += score.tokens - score.computed
    metrics = {"loss": score.loss, "lr": lr, "grad_norm": score.grad_norm}
    if trainer.job.objective not in ONLINE:  # where it would be taken for that of the answers
        metrics["accuracy"] = score.accuracy
    speed = score.tokens / watch.lap("steps")
    return {**metrics, **score.metrics, "tokens": score.tokens, "tokens_per_second": speed}


def _check_update(trainer: Trainer, batch: Sequence[Example], whole: bool) -> None:
    """An update can leave finite weights that give no finite loss. The next step would show that, but after the save.

    This takes a gradient, as a step does, since an evaluation would compile kernels of its own. For a checkpoint,
    one example is enough.
    """
    score = trainer.gradient(batch if whole else [max(batch, key=lambda example: supervised_tokens([example]))])
    norm = 0.0 if trainer.job.dtype == "fp16" else score.grad_norm or 0.0  # in fp16, a lower loss scale would mend it
    if not math.isfinite(score.loss + norm):
        raise RunError(
            f"Step {trainer.steps} left a model with loss {score.loss:.4g} and gradient norm {score.grad_norm:.4g}, "
            "so it was not saved. Try a lower --lr."
        )


def score_references(trainer: Trainer, source: BatchSource) -> None:
    """All that the run will ask of the reference, for a model that cannot be put back as it was."""
    progress = Progress(quiet_seconds=1.0)
    for step in range(1, source.steps + 1):
        trainer.score_reference(source.batch(step))
        if progress.due or step == source.steps:
            progress.show(step / source.steps, f"reference {step}/{source.steps}", last=step == source.steps)
    for _, indices in source.held_out_slices():
        trainer.score_reference(source.held_out_batch(indices), held_out=True)


def held_out_metrics(scorer: Scorer, source: BatchSource) -> dict[str, float]:
    scores = [(name, scorer.evaluate(source.held_out_batch(indices))) for name, indices in source.held_out_slices()]
    parts = [
        ({"loss": x.loss, **x.metrics} | ({f"loss/{name}": x.loss} if name else {}), x.denominator)
        for name, x in scores
    ]
    metrics = {}
    for name in dict.fromkeys(name for values, _ in parts for name in values):
        having = [(values[name], weight) for values, weight in parts if name in values]
        metrics[f"eval_{name}"] = sum(value * weight for value, weight in having) / sum(weight for _, weight in having)
    if not math.isfinite(loss := metrics["eval_loss"]):
        cure = scorer.hardware.cure_for_overflow(scorer.job.dtype)
        raise RunError(f"The held-out loss at step {scorer.steps} is {loss}. Try {cure}.")
    found = f"reward {metrics['eval_reward']:.4f}" if "eval_reward" in metrics else f"loss {loss:.4f}"
    if "eval_reward_accuracy" in metrics:
        found += f", reward accuracy {metrics['eval_reward_accuracy']:.1%},"
    say(f"held-out {found} at step {scorer.steps}")
    for key in (key for key in metrics if key.startswith("eval_loss/")):
        say(printable(f"  loss {metrics[key]:.4f} on {key.partition('/')[2]}"))
    return metrics
