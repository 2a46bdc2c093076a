"""A model on its GPU under a plan: runs a step's micro-batches, and finds a leaner plan if memory runs out."""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from strop.corpus.example import Example, TokenSequence, numbered, sequences_of, supervised_tokens, total_tokens
from strop.corpus.forest import Forest, segments, straddling
from strop.job import Job, Plan, UserError
from strop.job.errors import OutOfMemory
from strop.job.objectives import WITH_REFERENCE
from strop.kernels.fp8_matmul import has_fp8_matmul
from strop.kernels.launch import send, start_triton
from strop.kernels.loss import Head
from strop.models.backends import backend_of, suited
from strop.models.checkpoint import Checkpoint
from strop.models.model import Model
from strop.models.native.generation import steady_length
from strop.models.storage import Storage
from strop.models.tower import Tower
from strop.objectives.objective import Loss, Objective
from strop.objectives.readings import Forward, HeadInputs, SequenceLogprobs, TokenLogprobs
from strop.objectives.registry import objective_of
from strop.planning.planner import Planner
from strop.planning.speed import micro_batches
from strop.runs.trained import with_new_tokens
from strop.runtime.distributed import ALONE, ProcessGroup
from strop.runtime.hardware import DTYPES, Hardware, detect_hardware, is_out_of_memory, limit_memory
from strop.training.micro_batches import MicroBatchRunner, Task
from strop.training.reference import Reference
from strop.training.selfcheck import checked_hardware

T = TypeVar("T")
log = logging.getLogger("strop")
_IDLE = Forest.unmerged([TokenSequence(np.zeros(2, np.int64), np.zeros(2, bool))])


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float
    tokens: int
    supervised: int
    grad_norm: float | None = None  # before clipping
    computed: int = 0  # the tokens that are left after sharing
    denominator: int = 1  # of the loss: the tokens, pairs or answers that it is a mean over
    metrics: Mapping[str, float] = field(default_factory=dict)  # the objective's own
    margins: tuple[float, ...] = ()  # of each pair's rewards


class Scorer:
    def __init__(
        self,
        job: Job,
        plan: Plan,
        checkpoint: Checkpoint,
        max_tokens: int | None = None,
        group: ProcessGroup = ALONE,
        objective: Objective | None = None,
        sample: Sequence[Sequence[Example]] = (),
        graphs: bool = True,
        model: Model | None = None,  # if the checkpoint is loaded already
    ) -> None:
        """Check the job against the model and the GPU, then load the weights.

        `max_tokens` bounds the tokens of a step, and so of a micro-batch. Every process of the `group` is given the
        same examples, and takes its part of them. A `sample` of steps lets the planner see what sharing would save.
        """
        checkpoint = with_new_tokens(checkpoint, job)
        self.backend, self.group, self.objective = backend_of(checkpoint), group, objective or objective_of(job)
        job, hardware = suited(job, self.backend), detect_hardware()
        self.job = job = replace(job, dtype=hardware.arithmetic(job.dtype), lr=job.peak_rate)  # type: ignore[arg-type]
        if job.seq_len > (steady := steady_length(self.backend.architecture)):
            raise UserError(
                f"{checkpoint.name} changes its rope scaling beyond {steady} tokens. Use --seq-len {steady} or less."
            )
        if plan.shard and not group.gloo:
            raise UserError("--shard divides the weights among several GPUs. Add --gpus, or leave the option out.")
        max_tokens = max_tokens or job.batch * job.seq_len
        planner = Planner(job, plan, self.backend, hardware, max_tokens, list(map(sequences_of, sample)), graphs)
        self.hardware = _weakest(checked_hardware(planner), group)
        self.planner = replace(planner, hardware=self.hardware)
        self._memory, self._fallbacks = plan.memory, self.planner.resolved_plans()
        self.resolved = next(self._fallbacks)
        limit_memory(self.hardware.device, plan.memory_bytes)
        with self._fitting():
            self.model = model or Model(job, self.backend, self._storage())
            if self.resolved.image_tokens:
                _ = self._tower().module
            self.reference = Reference(self.model) if job.objective in WITH_REFERENCE else None
            # GRPO's KL term reads each token's score, so it only puts the adapters back, and stores nothing.
            has_kl_term = job.objective == "grpo" and job.objective_options.beta
            self.initial = Reference(self.model) if has_kl_term and job.method != "full" else None
        self.frozen: Scorer | None = None  # a teacher, or a whole model as it was before the first step
        if self.planner.frozen_model:
            (other, backend), rows = self.planner.frozen_model, self.resolved.micro_batch
            lean = Plan(memory=plan.memory, micro_batch=rows, recompute="all", eager=plan.eager, shard=False)
            self.frozen = Scorer(other, lean, backend.checkpoint, max_tokens, group, sample=sample, graphs=False)
        self.free_memory: Callable[[], bool] = lambda: False  # is tried before a leaner plan, and says if it freed any
        self.steps = self._computed = 0
        self.upcoming: Callable[[], Sequence[Example]] = tuple  # of the next step, which is prepared during this one
        self._ahead: tuple[Sequence[TokenSequence], list[list[Forest]]] = (), []  # those, and their micro-batches
        self._runner: MicroBatchRunner | None = None

    @property
    def plan(self) -> Plan:
        """The plan in force, every part pinned."""
        return self.resolved.pinned(self._memory)

    def evaluate(self, examples: Sequence[Example]) -> Score:
        loss = self._loss(examples, held_out=True)
        return self._score(examples, loss, self._summed(Task(loss, held_out=True)).tolist())

    def logprobs(self, sequences: Sequence[TokenSequence], held_out: bool = True) -> Tensor:
        """Each sequence's, summed over its supervised tokens: fp64, on the CPU."""
        return self.totals(SequenceLogprobs(sequences), held_out)

    def totals(self, loss: Loss, held_out: bool) -> Tensor:
        """The loss's, on the CPU."""
        return self._summed(Task(loss, held_out=held_out))[2:].cpu()

    def score_reference(self, examples: Sequence[Example], held_out: bool = False) -> None:
        """Ahead of time: whatever the objective will ask of the reference for these examples as one batch."""
        if self.reference:
            self.objective(examples, _Scores(self, held_out, reference_only=True))

    def _loss(self, examples: Sequence[Example], held_out: bool) -> Loss:
        return self.objective(examples, _Scores(self, held_out))

    def _storage(self) -> Storage:
        job, resolved, device = self.job, self.resolved, self.hardware.device
        if not resolved.eager:
            start_triton()
        if job.weights == "fp8" and not has_fp8_matmul(device, DTYPES[job.dtype]):
            log.warning(
                f"FP8 matmuls need bf16 and a GPU of the Ada generation or later. In {job.dtype} on the "
                f"{self.hardware.name} they are emulated: rounded alike, but slower than --weights bf16."
            )
        sharding = import_module("strop.models.sharding").Sharding(self.group, device) if resolved.shard else None
        return Storage(
            job.weights,
            DTYPES[job.dtype],
            device,
            fold=not resolved.eager and self.hardware.modern,
            embedding_on_host=resolved.offload != "none",
            sharding=sharding,
            fp8_inputs=job.weights == "fp8",
            own_dropout=job.objective == "sft",
        )

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            cure = "--weights nf4" if self.job.method != "full" else "--optimizer adamw8bit, or --method lora"
            raise OutOfMemory(f"The weights do not fit on the {self.hardware.name}. Try {cure}.") from None

    def _score(self, examples: Sequence[Example], loss: Loss, sums: Sequence[float]) -> Score:
        result = loss.result(sums[0], torch.tensor(sums[2:], dtype=torch.float64))
        return Score(
            loss=result.loss,
            accuracy=sums[1] / max(supervised_tokens(loss.sequences), 1),
            tokens=total_tokens(examples),
            supervised=supervised_tokens(examples),
            computed=self._computed,
            denominator=loss.denominator,
            metrics=result.metrics,
            margins=result.margins,
        )

    def _summed(self, task: Task) -> Tensor:
        """What the micro-batches give, over all processes.

        Where one of the loss's groups lies in several micro-batches, those run forward first.
        """
        sequences = numbered(task.loss.sequences) if task.loss.width else task.loss.sequences
        if task.loss.groups:
            task = replace(task, known=self._zeros(len(sequences)).fill_(torch.nan))
        if task.loss.width and not sequences:
            self._computed = 0
            self.model.parameters.gradients.zero_()
            return self._zeros(task.width)

        def run(runner: MicroBatchRunner) -> Tensor:
            if max(map(len, sequences)) > self.resolved.capacity or not supervised_tokens(sequences):
                raise ValueError("each sequence must fit a micro-batch, and one must have a supervised token")
            by_rank, own = self._micro_batches(sequences), task
            self._computed = sum(forest.tokens for forests in by_rank for forest in forests)
            if task.known is not None and (split := straddling(by_rank, task.loss.groups)):
                sums = self.group.all_reduce(self._run(runner, by_rank, task, split))[2:]
                indices = send(np.array(sorted(split)), sums.device)
                own = replace(task, known=task.known.index_copy(0, indices, sums[indices]))
            usage = self.model.storage.usage
            if task.scale is not None and usage and usage.coefficient and sum(map(len, by_rank)) + self.group.size > 2:
                runner.used.zero_()  # each expert's share of the whole step must be known before any backward pass
                self._run(runner, by_rank, Task(Forward(task.loss.sequences)), training=True)
                own = replace(own, usage=self.group.all_reduce(runner.used.clone()))
            if task.scale is not None:
                self.model.parameters.gradients.zero_()
                runner.used.zero_()
            sums = self._run(runner, by_rank, own)
            if task.scale is not None and not task.loss.width:  # any other loss reads copies of the sequences
                self._prepare_upcoming(runner)
            if runner.graphs:
                runner.graphs.capture_while_waiting()
            return sums

        sums = self._within_memory(run)
        self.group.largest(0)  # a lost process shows here, where the GPU would wait for it for ever
        return self.group.all_reduce(sums)

    def _run(
        self,
        runner: MicroBatchRunner,
        by_rank: list[list[Forest]],
        task: Task,
        only: set[int] | None = None,
        training: bool = False,
    ) -> Tensor:
        """This process's micro-batches; or those that `only` these sequences need, forward, with the same dropout."""
        chosen = [
            [(index, x) for index, x in enumerate(forests) if only is None or x.role == "store" or only & x.owners]
            for forests in by_rank
        ]
        own, sums, training = chosen[self.group.rank], self._zeros(task.width), training or task.scale is not None
        if self.resolved.shard:  # the others need this process's shards in each of their micro-batches
            own += [(index, _IDLE) for index in range(len(own), max(map(len, chosen)))]
        self._decode_ahead([forest for _, forest in own])
        for index, forest in own:
            if forest.role == "store":
                stored_at = index
            # A trunk must draw the same dropout when it is stored and when its gradient is taken.
            number = stored_at if forest.role == "backward" else index
            self.model.seed(self.steps, number * self.group.size + self.group.rank, training)
            sums += runner(forest, task if only is None else replace(task, scale=None))
        return sums

    def _micro_batches(self, sequences: Sequence[TokenSequence]) -> list[list[Forest]]:
        (upcoming, by_rank), self._ahead = self._ahead, ((), [])
        if list(map(id, upcoming)) == list(map(id, sequences)):
            return by_rank
        return micro_batches(sequences, self.backend, self.resolved)

    def _upcoming_micro_batches(self) -> list[Forest]:
        """This process's, of the next step. They are packed once, and kept for `_micro_batches`."""
        if not self._ahead[0] and (upcoming := sequences_of(self.upcoming())):
            self._ahead = upcoming, micro_batches(upcoming, self.backend, self.resolved)
        return self._ahead[1][self.group.rank] if self._ahead[0] else []

    def _prepare_upcoming(self, runner: MicroBatchRunner) -> None:
        """While the GPU is busy, so that it need not wait for the next step's first micro-batch."""
        for forest in self._upcoming_micro_batches()[:1]:
            runner.prepare(forest)

    def _decode_ahead(self, forests: list[Forest]) -> None:
        if self.resolved.image_tokens:
            forests = forests + self._upcoming_micro_batches()
        if any(each.images for forest in forests for each in forest.sequences):
            self._tower().expect(each for forest in forests for each in segments(forest, 0))

    def _tower(self) -> Tower:
        if not self.model.tower:
            name = self.backend.checkpoint.name
            raise UserError(f"The data has images, and {name} has no vision tower. Give a model that has one.")
        return self.model.tower

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.float64, device=self.hardware.device)

    def _compile_also(self) -> None:
        """Launch any kernels that are not a micro-batch's."""

    def _within_memory(self, work: Callable[[MicroBatchRunner], T]) -> T:
        """Do `work`, and if memory runs out, do it again on the next leaner plan."""
        while True:
            try:
                if self._runner is None:
                    self._runner = MicroBatchRunner(self.model, self.resolved)
                    self._runner.warm_up(self._compile_also)
                return work(self._runner)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._runner, self._ahead = None, ((), [])
            gc.collect()
            torch.cuda.empty_cache()
            if self.free_memory():
                continue
            if self.resolved.shard:
                raise OutOfMemory(f"The {self.hardware.name} ran out of memory. Add --resume, and a lower --memory.")
            if (leaner := next(self._fallbacks, None)) is None:
                raise OutOfMemory(
                    f"The {self.hardware.name} ran out of memory on the leanest plan allowed. "
                    "Try --weights nf4, a shorter --seq-len, or fewer pinned plan options."
                )
            self.resolved = leaner
            if leaner.offload != "none":
                self.model.offload_embeddings()
            log.warning(
                f"Memory ran out. Going on with --micro-batch {leaner.micro_batch} --recompute {leaner.recomputed} "
                f"--offload {leaner.offload}."
            )


@dataclass(frozen=True)
class _Scores:
    scorer: Scorer
    held_out: bool
    reference_only: bool = False

    def policy(self, sequences: Sequence[TokenSequence]) -> Tensor:
        return self.reference(sequences) if self.reference_only else self.scorer.logprobs(sequences, self.held_out)

    def reference(self, sequences: Sequence[TokenSequence]) -> Tensor:
        assert self.scorer.reference
        return self.scorer.reference(sequences, self.held_out, partial(self.scorer.logprobs, held_out=self.held_out))

    def reference_by_token(self, sequences: Sequence[TokenSequence], temperature: float) -> Tensor:
        with self.scorer.initial.restored() if self.scorer.initial else nullcontext():
            return (self.scorer.frozen or self.scorer).totals(TokenLogprobs(sequences, temperature), self.held_out)

    def teacher(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, Head]:
        assert self.scorer.frozen
        head = self.scorer.frozen.model.network.head
        self.scorer.frozen.totals(inputs := HeadInputs(sequences, head), held_out=True)
        return self.scorer.group.all_reduce(inputs.rows), head


def _weakest(own: Hardware, group: ProcessGroup) -> Hardware:
    """What all processes plan for, so that they choose one plan."""
    every = group.all_gather(own)
    if len({each.capability for each in every}) > 1:
        names = " and ".join(sorted({each.name for each in every}))
        raise UserError(f"The {names} are not of one generation. Choose GPUs that are, with CUDA_VISIBLE_DEVICES.")
    return replace(min(every, key=lambda each: (each.triton, each.memory)), count=group.size)
