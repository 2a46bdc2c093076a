"""A whole run's time, part by part, from a few seconds of it."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import count, cycle, pairwise
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from strop.benchmark import groundwork, synthetic
from strop.benchmark.arms import Arm, Tuning
from strop.benchmark.limit import needed_operations
from strop.benchmark.processes import holding_gpu, run_one
from strop.corpus.batches import BatchSource, Shuffled, Unanswered, batch_source, sample, take
from strop.corpus.example import Example, sequences_of, total_tokens
from strop.corpus.store import Examples
from strop.job import Job, Plan, RunError
from strop.models.checkpoint import Checkpoint
from strop.planning.speed import micro_batches
from strop.runs.checkpoints import TrainState
from strop.runtime.cache import cached
from strop.runtime.hardware import clock, detect_hardware, peak_bytes
from strop.training.sampling import Sampled, rewards_of
from strop.training.saving import USUAL_SECONDS, Saver
from strop.training.schedule import evaluation_interval
from strop.training.start import start as start_run
from strop.training.trainer import Trainer

# Steps are timed until there are so many and they have taken so many seconds: any pair will do.
_ENOUGH = (10, 5), (5, 10), (2, 60)
_SURVEYED_STEPS, _SURVEYED_TOKENS = 512, 2**25
_HELD_OUT_MICRO_BATCHES = 16
_START_PARTS = "imports", "data", "loading", "compiling", "saving"
_UNHIDDEN = 0.2  # of a capture's time, which a run loses by padding to larger graphs while it goes on
_MATTERS = 0.02  # of the whole run's time


def measured(job: Job, plan: Plan, tokens: float | None) -> dict[str, Any]:
    """What `train` would report of its plan, memory and time, if it ran next."""
    (model,) = groundwork.models([Arm("strop", job, plan, Tuning(), "strop")], scratch=job.method == "full")

    def trial() -> dict[str, Any]:
        with _scratch() as folder:
            return run_one(partial(_trial, job, plan, model.checkpoint, model.unwritten, tokens, folder))

    found = trial()
    # A first trial fills caches that the run will find, Triton's and cuDNN's. Where that matters, time things again.
    if found["one_off_seconds"] > _MATTERS * sum(found["seconds_by_part"].values()):
        found = trial()
    parts = found["seconds_by_part"]
    parts["start"] += found["import_seconds"]
    if job.data != () and parts["start"] > _MATTERS * sum(parts.values()):
        brief = replace(job, steps=1, epochs=None, holdout=0, eval_data=(), save_every=None, track=(), push=None)
        brief = replace(brief, model=model.checkpoint.name) if model.unwritten else brief
        with _scratch() as folder:
            run = partial(start_run, brief, folder / "run", Plan(**found["plan"]), False, ())
            real = run_one(partial(holding_gpu, run))["seconds_by_part"]
        parts["start"] = sum(real[part] for part in _START_PARTS)
    return {key: found[key] for key in ("plan", "peak_bytes", "tokens_per_second", "seconds_by_part")}


@contextmanager
def _scratch() -> Iterator[Path]:
    """A folder for one timed process to save in."""
    with tempfile.TemporaryDirectory(dir=cached("trials", [], lambda folder: None)) as folder:
        try:
            yield Path(folder)
        except RunError as error:
            raise RunError(f"The steps could not be timed: {error}") from None


def _trial(
    job: Job,
    plan: Plan,
    checkpoint: Checkpoint,
    unwritten: bool,
    tokens: float | None,
    folder: Path,
    take_gpu: Callable[[], None],
) -> dict[str, Any]:
    source = batch_source(job, 256)
    step_count = max(round(tokens / source.mean_tokens), 1) if tokens else source.steps
    tokens = tokens or round(step_count * source.mean_tokens)
    take_gpu()
    if unwritten:
        synthetic.fill(checkpoint, detect_hardware().device)
    begun = perf_counter()
    trainer = Trainer(job, plan, checkpoint, source.max_tokens, sample=sample(source))
    trainer.warm_up()
    start = clock(trainer.hardware.device) - begun
    with closing(Saver(trainer, folder, None)) as saver:
        trial = _Trial(trainer, saver, source)
        speed, one_off = trial.steps(step_count)
        steps, ahead = one_off + tokens / speed, 0.0
        if trainer.reference and tokens:
            if job.method != "full":
                steps += trial.reference_seconds(tokens)
            else:
                ahead = trial.reference_seconds(tokens)
        saves = step_count // job.save_every if job.save_every else int(steps // USUAL_SECONDS)
        at_the_end = bool(job.save_every and step_count and step_count % job.save_every == 0)
        held_out = source.held_out
        every = evaluation_interval(job, step_count)
        times = 1 + -(-step_count // every) if every else 2 + saves - at_the_end
        evaluating = trial.evaluation(held_out, times) if held_out else 0.0
        saving = trial.saves(saves, at_the_end, interval=steps / saves) if saves else 0.0
        start += trial.timed(partial(saver.finish, TrainState()))
    return {
        "plan": asdict(trainer.plan),
        "peak_bytes": peak_bytes(trainer.hardware.device),
        "tokens_per_second": tokens / steps if tokens else speed,
        "one_off_seconds": one_off if tokens else 0.0,  # of a run whose time is asked for
        "seconds_by_part": {"start": start, "steps": steps, "evaluating": ahead + evaluating, "saving": saving},
    }


class _Trial:
    def __init__(self, trainer: Trainer, saver: Saver, source: BatchSource) -> None:
        self.trainer, self.saver, self.source = trainer, saver, source
        self.sampled = Sampled(trainer, source, rewards_of(source)) if isinstance(source, Unanswered) else None
        self.seconds: dict[int, float] = {}  # of each timed step, with nothing in it done for the first time
        self.reference: dict[int, float] = {}  # the seconds of their reference, which those leave out
        self.sizes: set[tuple[int, str]] = set()  # of the run's graphs
        self.capture = 0.0  # the seconds that one costs

    def timed(self, action: Callable[[], Any]) -> float:
        start = perf_counter()
        action()
        return clock(self.trainer.hardware.device) - start

    def step(self, number: int, following: int | None = None) -> float:
        """At a rate of zero, which takes as long and cannot diverge."""
        if self.trainer.reference:
            self.reference[number] = self.score_reference(self.source.batch(number), held_out=False)
        if self.trainer.model.tower and (self.trainer.job.epochs or 1) <= 1:  # as in the run, it meets no image twice
            self.trainer.model.tower.forget()
        source = self.sampled or self.source
        self.trainer.upcoming = partial(source.upcoming, following) if following else tuple
        return self.timed(lambda: self.saver.note(asdict(self.trainer.step(source.batch(number), 0.0))))

    def score_reference(self, examples: Sequence[Example], held_out: bool) -> float:
        if not self.trainer.reference:
            return 0.0
        self.trainer.reference.known.clear()
        return self.timed(partial(self.trainer.score_reference, examples, held_out))

    def reference_seconds(self, tokens: float) -> float:
        """A row's reference is computed once. KTO's statistic needs as much again, for each step's new neighbours."""
        assert isinstance(self.source, Shuffled)
        scored = min(tokens, int(self.source.data.train.lengths.sum()))
        if self.trainer.job.objective == "kto":
            scored = (scored + tokens) / 2
        timed_tokens = sum(total_tokens(self.source.batch(number)) for number in self.reference)
        return scored * sum(self.reference.values()) / timed_tokens

    def graphs(self, examples: Sequence[Example]) -> set[tuple[int, str]]:
        resolved = self.trainer.resolved
        (batches,) = micro_batches(sequences_of(examples), self.trainer.backend, resolved)
        lengths = [batch.lengths for batch in batches if resolved.graphs]
        return {(resolved.padded(each), resolved.kernel(each)) for each in lengths}

    def steps(self, step_count: int) -> tuple[float, float]:
        """The run's steady tokens a second, and its seconds for what is done once: the first step, and new graphs."""
        trainer, costs, graphs, tokens = self.trainer, {}, {}, 0
        for number in range(1, min(step_count or _SURVEYED_STEPS, _SURVEYED_STEPS) + 1):
            batch = self.source.batch(number)
            costs[number] = needed_operations(trainer.job, trainer.backend.architecture, batch)
            graphs[number], tokens = self.graphs(batch), tokens + total_tokens(batch)
            if tokens > _SURVEYED_TOKENS:
                break
        self.sizes, ranked = set().union(*graphs.values()), sorted(costs, key=costs.__getitem__)

        extras: list[tuple[float, int]] = []  # what a step took more the first time, and how many graphs were new
        met: set[tuple[int, str]] = set()
        order = list(_spread(ranked))
        for number, following in pairwise([*order, order[0]]):
            first = None
            if (new := graphs[number] - met) or not extras:
                first = self.timed(partial(trainer.capture, [self.source.batch(number)])) + self.step(number, number)
                first, met = first + self.reference.get(number, 0), met | new
            self.seconds[number] = self.step(number, following)
            if first is not None:
                extras.append((first - self.seconds[number] - self.reference.get(number, 0), len(new)))
            if any(len(self.seconds) >= steps and sum(self.seconds.values()) >= least for steps, least in _ENOUGH):
                break
        # The median, since the step that first meets cuDNN waits for far more than its graph.
        whole = max(median([extra / new for extra, new in extras[1:]] or [0]), 0)
        self.capture, later = _UNHIDDEN * whole, sum(new for _, new in extras[1:])
        one_off = max(sum(extra for extra, _ in extras) - whole * later, 0)
        one_off += self.capture * (later + len(self.sizes - met))
        seconds_an_operation = sum(self.seconds.values()) / sum(costs[number] for number in self.seconds)
        return tokens / (seconds_an_operation * sum(costs.values())), one_off

    def evaluation(self, examples: Examples, times: int) -> float:
        if sampled := self.sampled:  # as many answers as a step has, which is all that the generator takes at a time
            first = range(min(len(examples), self.trainer.job.batch * self.trainer.job.objective_options.samples))
            seconds = self.timed(lambda: self.trainer.evaluate(sampled.held_out_batch(first)))
            return times * seconds * len(examples) / len(first)
        total, capacity = int(examples.lengths.sum()), self.trainer.resolved.capacity
        some = take(examples, range(0, len(examples), math.ceil(total / (_HELD_OUT_MICRO_BATCHES * capacity))))
        self.trainer.evaluate(some)
        seconds = self.score_reference(some, held_out=True) + times * self.timed(partial(self.trainer.evaluate, some))
        return seconds * total / total_tokens(some) + self.capture * len(self.graphs(some) - self.sizes)

    def saves(self, saves: int, at_the_end: bool, interval: float) -> float:
        """A save is written while steps go on, and slows them. One at the end is waited for whole."""
        whole = self.timed(lambda: (self.saver.save(TrainState()), self.saver.wait()))  # type: ignore[func-returns-value]
        steps, alone = cycle(self.seconds), 0.0
        self.step(next(steps))  # else there is nothing new to save
        beside = self.timed(partial(self.saver.save, TrainState()))
        while alone < min(2 * whole, interval):
            beside, alone = beside + self.step(number := next(steps)), alone + self.seconds[number]
        return at_the_end * whole + (saves - at_the_end) * max(beside + self.timed(self.saver.wait) - alone, 0)


def _spread(ranked: Sequence[int]) -> Iterator[int]:
    """Each once, from the middle one on, in an order of which any beginning samples them all evenly."""
    left = dict(enumerate(ranked))
    for index in count():
        if not left:
            return
        if (place := int((0.5 + index * 0.6180339887) % 1 * len(ranked))) in left:
            yield left.pop(place)
