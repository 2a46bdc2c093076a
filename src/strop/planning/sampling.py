"""What the objectives that sample add to a plan: the generator's cache and time, and any second model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from strop.corpus.example import TokenSequence
from strop.generation.capacity import LIMITS, bytes_needed, bytes_of_pages, wanted, within
from strop.job import Job, UserError
from strop.job.resolved import ResolvedPlan
from strop.kernels.divergence import SLICE_ROWS
from strop.kernels.paged import PAGE, RECURRENT
from strop.models.backend import Backend
from strop.models.backends import backend_of, suited
from strop.models.checkpoint import find
from strop.models.language import LanguageModel
from strop.models.native.generation import cache_specs
from strop.planning.memory import bytes_of, estimate
from strop.planning.rates import Rates
from strop.planning.speed import LAUNCH_SECONDS, step_seconds
from strop.runs.inheritance import parent_of
from strop.runtime.hardware import DTYPES

_KERNELS_A_LAYER = 14  # in a decode step
_LAYER_SECONDS = 50e-6  # in which those fill and drain, on an H200
_BYTES_A_LOGIT = 8  # that the head and choosing a token move
_FOUR_BIT_BYTES = 5  # whose reading takes as long as dequantising one weight for several rows


def teacher_of(job: Job) -> tuple[Job, Backend] | None:
    """Its weights are stored as in its own run, if it is one, and else as the student's."""
    if job.objective != "gkd":
        return None
    if not job.teacher:
        raise UserError("--objective gkd needs a --teacher: a model with the same tokenizer.")
    backend = backend_of(find(job.teacher, bare=True))
    run = None if backend.checkpoint.bare else parent_of(job.teacher, None)
    backend.require("prompts")
    return _frozen(
        replace(job, model=job.teacher, weights=(run.job if run else job).stored_weights, method="lora"), backend
    )


def frozen_model(job: Job, backend: Backend) -> tuple[Job, Backend] | None:
    """A teacher, or the reference of a whole model, which cannot score ahead answers that do not exist yet."""
    if job.objective == "grpo" and job.objective_options.beta and job.method == "full":
        if backend.checkpoint.bare and job.seed:  # a frozen model's random weights are those of seed 0
            raise UserError(f"{job.model} is a config, so the KL term has no model to keep near. Leave --beta out.")
        return _frozen(job, backend)
    return teacher_of(job)


def _frozen(like: Job, backend: Backend) -> tuple[Job, Backend]:
    """A model with no adapter gets the smallest, which adds nothing."""
    job = Job(like.model, weights=like.weights, dtype=like.dtype, seq_len=like.seq_len)
    return suited(job if backend.adapter else replace(job, rank=1), backend), backend


def frozen_bytes(job: Job, backend: Backend, resolved: ResolvedPlan, answer_tokens: int) -> int:
    """Its weights, what its head reads of a step's answers, and its forward pass or the fp32 logits of both models."""
    model, itemsize = backend.architecture, DTYPES[job.dtype].itemsize
    weights = estimate(job, backend, replace(resolved, offload="none"))["weights"]
    widest = 3 * max(block.active_size for block in model.blocks) + 6 * model.hidden_size
    working = max(resolved.capacity * widest * itemsize, SLICE_ROWS * model.vocab_size * 20)
    return weights + 2 * answer_tokens * model.hidden_size * itemsize + working


def frozen_seconds(
    job: Job, backend: Backend, resolved: ResolvedPlan, rates: Rates, sequences: Sequence[TokenSequence]
) -> float:
    forward = replace(resolved, graphs=False, recomputed=0, offload="none", trunk=0)
    return 0.45 * step_seconds(job, backend, forward, rates, sequences)


@dataclass(frozen=True)
class Sampling:
    """Of one GPU's part of a step."""

    job: Job
    backend: Backend
    on_gpu: bool
    lengths: Sequence[int]  # of its prompts with their answers

    @cached_property
    def _model(self) -> LanguageModel:
        model, dtype = self.backend.architecture, DTYPES[self.job.dtype]
        outline = LanguageModel(torch.device("meta"), dtype, model.vocab_size)
        outline.cache_specs = cache_specs(model, dtype)
        return outline

    @property
    def _limits(self) -> tuple[int, int]:
        return LIMITS["cuda" if self.on_gpu else "cpu"]

    @cached_property
    def ideal_bytes(self) -> int:
        """With which no answer waits."""
        return bytes_needed(self._model, wanted(self._model, self.lengths, *self._limits))

    @cached_property
    def least_bytes(self) -> int:
        return bytes_needed(self._model, wanted(self._model, self.lengths, 1, 256))

    def seconds(self, memory: int, graphs: bool, rates: Rates, sequences: Sequence[TokenSequence]) -> float:
        """With `memory` bytes for the cache: each decode step reads the weights once, and each row's cache."""
        model, ideal = self.backend.architecture, wanted(self._model, self.lengths, *self._limits)
        capacity = within(max(memory, self.least_bytes), self._model, self.lengths, *self._limits)
        share = min((capacity.pages[window] / count for window, count in ideal.pages.items()), default=1)
        at_a_time = max(min(capacity.rows, share * ideal.rows), 1)
        tokens = sum(each.supervised for each in sequences)
        steps = max(max(each.supervised for each in sequences), tokens / at_a_time)
        matrices, head = sum(x.active_size for x in model.all_linears()), model.vocab_size * model.hidden_size
        sizes = [(min(at_a_time * x.active_size, x.size), bytes_of(x, self.job)) for x in model.all_linears()]
        read = sum(count * (each if each >= 1 else _FOUR_BIT_BYTES) for count, each in sizes)
        read += head * DTYPES[self.job.dtype].itemsize
        matmuls = max(steps * read / rates.bytes, 2 * tokens * (matrices + head) / rates.operations)
        cached = sum(
            each.supervised * size * (2 if window == RECURRENT else min(len(each) - each.supervised / 2, window) / PAGE)
            for window, size in bytes_of_pages(self._model).items()
            for each in sequences
        )
        prompts = sum(len(each) - each.supervised for each in sequences) / self.job.objective_options.samples
        layers = steps * model.layers if rates.on_gpu else 0
        busy = matmuls + (cached + tokens * _BYTES_A_LOGIT * model.vocab_size) / rates.bytes + layers * _LAYER_SECONDS
        host = 0 if graphs else layers * _KERNELS_A_LAYER * LAUNCH_SECONDS
        return 2 * prompts * matrices / rates.operations + max(busy, host)
