"""Where the steps' examples come from."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from strop.corpus.example import Example, SequenceGroup, TokenSequence
from strop.corpus.order import max_step_tokens, step_count, step_examples
from strop.corpus.prepare import Prepared, prepare
from strop.corpus.store import Examples
from strop.job import Job
from strop.job.objectives import ONLINE, PREFERENCES

_SAMPLE_TOKENS, _SAMPLE_STEPS = 2**17, 4
_SLICE = 512  # held-out examples that are in memory at a time


class BatchSource(Protocol):
    """A step's batch depends on its number and the model alone, so resuming needs no state of it."""

    @property
    def steps(self) -> int:
        """How many the job takes; 0 if it does not say."""

    @property
    def mean_tokens(self) -> float: ...

    @property
    def max_tokens(self) -> int:
        """Of a step, or of a held-out sequence if that has more."""

    @property
    def held_out(self) -> Examples | None: ...

    def held_out_slices(self) -> list[tuple[str | None, range]]:
        """Those that are scored at a time, after the name of their source if there are several."""

    def batch(self, step: int, /) -> list[Example]:
        """Steps count from 1."""

    def upcoming(self, step: int, /) -> list[Example]:
        """The very examples that `batch` will give, if they are known beforehand; else any that have its images."""

    def held_out_batch(self, indices: range, /) -> list[Example]: ...


@dataclass(frozen=True)
class Shuffled:
    """The job's data, in a new order in each epoch."""

    job: Job
    data: Prepared
    _upcoming: dict[int, list[Example]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def steps(self) -> int:
        return step_count(self.job, self.data.mix.size)

    @property
    def epoch_steps(self) -> int:
        return -(-self.data.mix.size // self.job.batch)

    @property
    def mean_tokens(self) -> float:
        return self.data.mix.total(self.data.train.lengths) / self.epoch_steps

    @cached_property
    def max_tokens(self) -> int:
        longest = max(int(each.lengths.max()) for each in (self.data.train, self.held_out) if each)
        if self.job.objective == "kto":  # which joins one row's prompt to another's answer
            longest *= 2
        of_steps = max_step_tokens(self.data.train.lengths, self.job.batch, self.job.seed, self.steps, self.data.mix)
        return max(of_steps, min(longest, self.job.seq_len))

    @property
    def held_out(self) -> Examples | None:
        return self.data.held_out

    def held_out_slices(self) -> list[tuple[str | None, range]]:
        # A teacher's rows are kept for a whole slice, and the plan has room for a step's.
        size = self.job.batch * self.job.objective_options.samples if self.job.objective == "gkd" else _SLICE
        runs = self.data.held_out_mix.runs() if self.data.held_out_mix else ()
        return [(name, each) for name, run in runs for each in slices(run, size)]

    def batch(self, step: int) -> list[Example]:
        return self._upcoming.pop(step, None) or take(self.data.train, self.indices(step))

    def upcoming(self, step: int) -> list[Example]:
        batch = self.batch(step)
        self._upcoming.clear()
        return self._upcoming.setdefault(step, batch)

    def indices(self, step: int) -> list[int]:
        places = step_examples(self.data.mix.size, self.job.batch, self.job.seed, step)
        return self.data.mix.drawn((step - 1) // self.epoch_steps, places).tolist()

    def held_out_batch(self, indices: range) -> list[Example]:
        assert self.held_out
        return take(self.held_out, indices)


class Unanswered(Shuffled):
    """The job's prompts, for planning. Random answers of the greatest length stand in for those to be sampled."""

    @cached_property
    def longest(self) -> int:
        """Of a prompt with its answer."""
        return int(self._answered(max(each.lengths.max() for each in (self.data.train, self.held_out) if each)))

    @property
    def mean_tokens(self) -> float:
        return self.data.mix.total(self._lengths) / self.epoch_steps

    @cached_property
    def max_tokens(self) -> int:
        return max(
            max_step_tokens(self._lengths, self.job.batch, self.job.seed, self.steps, self.data.mix), self.longest
        )

    def batch(self, step: int) -> list[Example]:
        generator = np.random.default_rng([self.job.seed, step])
        prompts = self.data.train.sequences(self.indices(step))
        return [_with_random_answers(self.job, each, self.data.largest_id + 1, generator) for each in prompts]

    def upcoming(self, step: int) -> list[Example]:
        return self.batch(step) if len(self.data.train.image_tokens) else []

    @cached_property
    def _lengths(self) -> NDArray[np.int64]:
        return self.job.objective_options.samples * self._answered(self.data.train.lengths)

    def _answered(self, lengths: Any) -> Any:
        return np.minimum(lengths + self.job.objective_options.max_tokens, self.job.seq_len)


def _with_random_answers(job: Job, prompt: TokenSequence, vocab_size: int, random: np.random.Generator) -> Example:
    options = job.objective_options
    length = min(len(prompt) + options.max_tokens, job.seq_len)
    answers = random.integers(vocab_size, size=(options.samples, length - len(prompt)), dtype=np.int32)
    loss_mask = np.arange(length) >= len(prompt)
    return SequenceGroup([replace(prompt, ids=np.concatenate([prompt.ids, x]), loss_mask=loss_mask) for x in answers])


@dataclass(frozen=True)
class RandomTokens:
    """Full rows, for timing a job that has no data.

    All is supervised; of a pair, the second half; and of a sampled answer, the last --max-tokens.
    """

    job: Job
    vocab_size: int
    held_out = None

    @property
    def steps(self) -> int:
        return self.job.steps or 0

    @property
    def max_tokens(self) -> int:
        sequences = 2 if self.job.objective in PREFERENCES else self.job.objective_options.samples
        return self.job.batch * self.job.seq_len * sequences

    mean_tokens = max_tokens

    def batch(self, step: int) -> list[Example]:
        generator, shape = np.random.default_rng([self.job.seed, step]), (self.job.batch, self.job.seq_len)
        rows = generator.integers(self.vocab_size, size=shape, dtype=np.int32)
        if self.job.objective == "sft":
            return [TokenSequence.unmasked(row) for row in rows]
        if self.job.objective in ONLINE:
            prompts = map(TokenSequence.unmasked, rows[:, : -self.job.objective_options.max_tokens])
            return [_with_random_answers(self.job, prompt, self.vocab_size, generator) for prompt in prompts]
        answer = np.arange(self.job.seq_len) >= self.job.seq_len // 2
        others = np.where(answer, generator.integers(self.vocab_size, size=shape, dtype=np.int32), rows)
        pairs = zip(rows, others, strict=True)
        return [SequenceGroup([TokenSequence(row, answer) for row in pair], (True, False)) for pair in pairs]

    def upcoming(self, step: int) -> list[Example]:
        return []

    def held_out_batch(self, indices: range) -> list[Example]:
        return []

    def held_out_slices(self) -> list[tuple[str | None, range]]:
        return []


def batch_source(job: Job, vocab_size: int) -> BatchSource:
    return RandomTokens(job, vocab_size) if job.data == () else shuffled(job, prepare(job))


def shuffled(job: Job, data: Prepared) -> Shuffled:
    return Unanswered(job, data) if job.objective in ONLINE else Shuffled(job, data)


def slices(indices: range, size: int = _SLICE) -> Iterator[range]:
    return (indices[start : start + size] for start in range(0, len(indices), size))


def sample(source: BatchSource) -> list[list[Example]]:
    """The first steps: enough to tell what the data is like, and few enough to be quick."""
    if isinstance(source, RandomTokens):
        return [source.batch(1)] if source.job.objective in ONLINE else []  # whose answers share their prompt
    count = min(math.ceil(_SAMPLE_TOKENS / source.mean_tokens), _SAMPLE_STEPS, source.steps)
    steps = [source.batch(step + 1) for step in range(count)]
    return with_largest_image(steps, source.data.train, source.held_out) if isinstance(source, Shuffled) else steps


def with_largest_image(steps: list[list[Example]], *sets: Examples | None) -> list[list[Example]]:
    """A sample of steps, from which the planner can tell what the vision tower needs."""
    if not (having := [each for each in sets if each and len(each.image_tokens)]):
        return steps
    largest = max(having, key=lambda each: each.image_tokens.max())
    images = largest.sequences([largest.with_largest_image()])[-1].images
    # A sequence may end before the last of its images, so these cost the sample nothing.
    first, *others = steps[0][0].sequences
    example = SequenceGroup([replace(first, images=(*first.images, *images)), *others], steps[0][0].desirable)
    return [[example, *steps[0][1:]], *steps[1:]]


def take(examples: Examples, indices: Iterable[int]) -> list[Example]:
    return [SequenceGroup(examples.sequences([index]), examples.desirable(index)) for index in indices]
