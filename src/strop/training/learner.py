"""A model on its card, with its adapters and optimiser: takes steps and measures loss."""

import gc
import logging
import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TypeVar

import torch
from torch import Tensor

from strop.corpus.document import Document
from strop.corpus.packing import share_out
from strop.job import Job, Plan, RunError, UserError
from strop.job.errors import OutOfMemory
from strop.kernels.dropout import noise_for
from strop.kernels.launch import wake
from strop.models import rope
from strop.models.adapters import Adapters
from strop.models.checkpoint import Checkpoint, Tensors
from strop.models.decoder import Decoder
from strop.models.families import architecture
from strop.models.loading import Storage, format_to_pack, load
from strop.models.shape import Architecture
from strop.training import planner
from strop.training.adamw import AdamW
from strop.training.card import DTYPES, confine, this_card
from strop.training.passes import Model, Passes

T = TypeVar("T")
log = logging.getLogger("strop")
_FP16_SCALE, _FP16_GROWTH_STEPS = 2.0**16, 500


@dataclass(frozen=True)
class Score:
    loss: float  # the mean over the supervised tokens
    accuracy: float
    tokens: int
    supervised: int
    grad_norm: float | None = None  # before clipping


class Learner:
    def __init__(self, job: Job, plan: Plan, checkpoint: Checkpoint, most_tokens: int | None = None) -> None:
        """Check the job against the model and the card, then load the weights.

        `most_tokens` bounds the tokens of one call to `step`; it is also the largest pass that `evaluate` makes.
        """
        self.card = this_card()
        self.job = job = replace(job, dtype=self.card.arithmetic(job.dtype))  # type: ignore[arg-type]
        self.architecture = model = architecture(checkpoint.config, checkpoint.name)
        if job.seq_len > (
            steady := min(map(rope.steady_until, (each.rope for each in model.attentions)), default=math.inf)
        ):
            raise UserError(
                f"{checkpoint.name} changes its rope scaling beyond {steady} tokens. Use --seq-len {steady} or less."
            )
        self._most_tokens, self._memory = most_tokens or job.batch * job.seq_len, plan.memory
        self._routes = planner.routes(
            replace(job, weights=checkpoint.held_as(job.weights)), plan, model, self.card, self._most_tokens
        )
        tensors, route, device = Tensors(checkpoint.name), self._routes[0], self.card.device

        confine(device, plan.memory_bytes)
        if not route.eager:
            wake()
        storage = Storage(
            format_to_pack(job.weights, tensors),
            DTYPES[job.dtype],
            device,
            not route.eager and self.card.modern,
            route.offload != "none",
        )
        try:
            self.adapters = Adapters.fresh(job, list(model.all_linears()), device)
            self.model: Model = _loader(model)(model, tensors, self.adapters, storage)
            self._optimizer = AdamW(self.adapters.values, job.betas, job.weight_decay)
        except torch.OutOfMemoryError:
            raise OutOfMemory(f"The weights do not fit on the {self.card.name}. Try --weights nf4.") from None
        self._passes: Passes | None = None
        self.steps = 0
        self._loss_scale = _FP16_SCALE if job.dtype == "fp16" else 1.0

    @property
    def plan(self) -> Plan:
        """The plan in force, every part pinned."""
        return self._routes[0].plan(self._memory)

    def warm_up(self) -> None:
        """Compile now what the first step would."""
        self._within_memory(lambda passes: None)

    def gradient(self, documents: Sequence[Document]) -> Score:
        """Leave the gradient of the documents' mean loss in `adapters.gradients`, times any fp16 loss scale."""
        return self._within_memory(lambda passes: self._score(passes, documents, learn=True))

    def step(self, documents: Sequence[Document], rate: float) -> Score:
        """One optimiser step. A loss or gradient that is not finite raises RunError and changes nothing."""
        score = self.gradient(documents)
        while math.isfinite(score.loss) and not math.isfinite(score.grad_norm or 0) and self._loss_scale > 1:
            self._loss_scale /= 2
            score = self.gradient(documents)
        norm = score.grad_norm or 0.0
        if not math.isfinite(score.loss + norm):
            cure = "--dtype bf16 or fp32" if self.job.dtype == "fp16" else "a lower --lr"
            raise RunError(
                f"Step {self.steps + 1} has loss {score.loss:.4g} and gradient norm {norm:.4g}. "
                f"It was not applied. Try {cure}."
            )
        factor = (min(self.job.clip / (norm + 1e-6), 1.0) if self.job.clip else 1.0) / self._loss_scale
        if factor != 1:
            self.adapters.gradients.mul_(factor)
        self.steps += 1
        self._optimizer.update(self.adapters.gradients, self.steps, rate)
        if self.job.dtype == "fp16" and self.steps % _FP16_GROWTH_STEPS == 0:
            self._loss_scale *= 2
        return score

    def evaluate(self, documents: Sequence[Document]) -> Score:
        return self._within_memory(lambda passes: self._score(passes, documents, learn=False))

    def state(self) -> dict[str, Tensor]:
        """Views of everything that steps change, under names that no plan affects. The adapter has PEFT's keys."""
        state = self.adapters.named()
        for name in ("mean", "square"):
            state |= {f"{name}.{key}": x for key, x in self.adapters.named(getattr(self._optimizer, name)).items()}
        return state | {"steps": torch.tensor(self.steps), "loss_scale": torch.tensor(self._loss_scale)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, view in self.state().items():
            view.copy_(state[key])
        self.steps, self._loss_scale = int(state["steps"]), float(state["loss_scale"])

    def _score(self, passes: Passes, documents: Sequence[Document], learn: bool) -> Score:
        supervised = sum(int(document.learned[1:].sum()) for document in documents)
        if max(map(len, documents)) > passes.most_tokens or not supervised:
            raise ValueError("each document must fit a pass, and one must have a learned token")
        gradients, sums = self.adapters.gradients, []
        if learn:
            gradients.zero_()
        for index, some in enumerate(share_out(documents, passes.most_tokens)):
            if self.job.dropout or self.architecture.lacking:  # transformers' models may have dropout of their own
                key = zlib.crc32(f"{self.job.seed} {self.steps} {index}".encode())
                self.adapters.noise.copy_(noise_for(key, self.job.dropout * learn), non_blocking=True)
            sums.append(passes(some, self._loss_scale / supervised if learn else None))
        # The one place in a step where the host waits for the card.
        loss, right, norm = torch.cat([torch.stack(sums).sum(0), _norm(gradients)[None]]).tolist()
        tokens = sum(map(len, documents))
        return Score(
            loss / supervised, right / supervised, tokens, supervised, norm / self._loss_scale if learn else None
        )

    def _within_memory(self, work: Callable[[Passes], T]) -> T:
        """Do `work`, and if memory runs out, do it again on the next leaner route."""
        while True:
            try:
                if self._passes is None:
                    self._passes = Passes(self.model, self._routes[0], self._most_tokens)
                    self._passes.warm_up()
                return work(self._passes)
            except RuntimeError as error:
                # Graphs, cuBLAS and Triton take memory outside PyTorch's allocator, and have errors of their own.
                if not isinstance(error, torch.OutOfMemoryError) and not re.search(
                    "out of memory|ALLOC_FAILED", str(error)
                ):
                    raise
                self._passes = None
            gc.collect()
            torch.cuda.empty_cache()
            if len(self._routes) == 1:
                raise OutOfMemory(
                    f"The {self.card.name} ran out of memory on the leanest plan allowed. "
                    "Try --weights nf4, a shorter --seq-len, or fewer pinned plan options."
                )
            self._routes.pop(0)
            route = self._routes[0]
            if route.offload != "none" and isinstance(self.model, Decoder):
                self.model = replace(self.model, embed=self.model.embed.on_host(self.model.head.weight))
            log.warning(
                "Memory ran out. Going on with --micro-batch %d --recompute %d --offload %s.",
                *(route.rows, route.recomputed, route.offload),
            )


def _norm(flat: Tensor) -> Tensor:
    # A CPU sums millions of squares in one fp32 running total, which falls short; in parts, it does not.
    return flat.norm() if flat.is_cuda else torch.stack([part.norm() for part in flat.split(2**14)]).norm()


def _loader(model: Architecture) -> Callable[..., Model]:
    return import_module("strop.models.foreign").load if model.lacking else load
