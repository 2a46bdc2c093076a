"""The training loop."""

import math
from collections.abc import Callable

from strop.corpus.order import step_examples
from strop.corpus.prepare import Prepared
from strop.corpus.store import Examples
from strop.job import RunError, UserError
from strop.job.errors import OutOfMemory, RankLost
from strop.training.card import peak_bytes
from strop.training.checkpoints import Tally
from strop.training.learner import Learner
from strop.training.progress import Progress, say
from strop.training.saving import Bystander, Saver
from strop.training.schedule import rate
from strop.training.signals import deferred
from strop.training.stopwatch import Stopwatch
from strop.training.trackers import Line

_SLICE = 512  # held-out examples that are in memory at a time


def fit(
    learner: Learner,
    data: Prepared,
    steps: int,
    tally: Tally,
    saver: Saver | Bystander,
    track: Callable[[Line], None],
    watch: Stopwatch,
) -> int | None:
    """Take the steps that are left of `steps`. If a signal stops them, save and return its number."""
    job, device, first = learner.job, learner.card.device, learner.steps + 1

    def evaluate() -> dict[str, float]:
        if data.held_out is None:
            return {}
        loss = tally.held_out[str(learner.steps)] = held_out_loss(learner, data.held_out)
        watch.lap("evaluating")
        return {"eval_loss": loss}

    def save() -> None:
        tally.peak_bytes = max(tally.peak_bytes, peak_bytes(device))
        saver.save(tally)
        watch.lap("saving")

    if first == 1 and (before := evaluate()):
        track({"step": 0} | before)
    progress = Progress(steps, lambda: peak_bytes(device))
    with deferred() as signals:

        def stopping() -> int:
            """The signal, if any rank has had one."""
            return learner.ranks.largest(next(iter(signals), 0))[0]

        try:
            for step in range(first, steps + 1):
                documents = data.train.documents(step_examples(len(data.train), job.batch, job.seed, step))
                score = learner.step(documents, lr := rate(job, step, steps))
                seconds = watch.lap("steps")
                tally.loss, tally.tokens = score.loss, tally.tokens + score.tokens
                progress.show(step, score.loss, score.tokens, seconds)

                line = {"step": step, "loss": score.loss, "lr": lr, "grad_norm": score.grad_norm}
                line |= {"accuracy": score.accuracy, "tokens": score.tokens}
                line |= {"tokens_per_second": score.tokens / seconds}
                try:
                    [due] = learner.ranks.largest(saver.due(step))
                    if (due or step == steps) and not stopping():
                        line |= evaluate()
                finally:
                    saver.note(line)
                    track(line)
                if due:
                    save()
                if stopping():
                    break
        except (OutOfMemory, RankLost, UserError) as error:  # the steps so far are sound, and can be gone on from
            if isinstance(error, UserError) or not learner.route.shards:  # a sharded save takes every rank
                save()
            raise
        saver.wait()
        if signal := stopping():
            save()
            saver.wait()
            return signal
    if str(steps) not in tally.held_out:  # the sitting before this one stopped just short of it
        evaluate()
    return None


def held_out_loss(learner: Learner, examples: Examples) -> float:
    indices = range(len(examples))
    scores = [learner.evaluate(examples.documents(indices[start : start + _SLICE])) for start in indices[::_SLICE]]
    loss = sum(score.loss * score.supervised for score in scores) / sum(score.supervised for score in scores)
    if not math.isfinite(loss):
        cure = "--dtype bf16 or fp32" if learner.job.dtype == "fp16" else "a lower --lr"
        raise RunError(f"The held-out loss at step {learner.steps} is {loss}. Try {cure}.")
    say(f"held-out loss {loss:.4f} at step {learner.steps}")
    return loss
