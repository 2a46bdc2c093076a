"""One micro-batch: forward through the model, the objective, and backward."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from strop.corpus.example import TokenSequence
from strop.corpus.forest import Forest, merged, repeats, segments, stream
from strop.images.image import Segment
from strop.job.resolved import ResolvedPlan
from strop.kernels.fp8_rows import fp8_inputs_enabled, no_fp8_inputs
from strop.kernels.launch import compiling, form, pinned, send
from strop.kernels.layout import Layout
from strop.kernels.piecewise import on_capture_stream
from strop.kernels.trunk import Trunk
from strop.models.model import Model
from strop.models.recompute import backward
from strop.models.tower import layout_rows
from strop.objectives.objective import Loss, Targets, coefficients
from strop.objectives.sft import Supervised
from strop.training.graphs import Graphs


@dataclass(frozen=True)
class Task:
    """What is done with each micro-batch of a step."""

    loss: Loss
    scale: float | None = None  # the multiple of the gradient that is added, if any
    held_out: bool = False
    known: Tensor | None = None  # for a loss that has groups: see Targets
    usage: Tensor | None = None  # of the experts in the whole step, if the balancing loss needs that ahead

    @property
    def width(self) -> int:
        """How many sums a micro-batch gives: its loss, its count of right targets, and the loss's totals."""
        return 2 + self.loss.width


class _LaidOut(NamedTuple):
    forest: Forest
    ids: Tensor  # on the host
    with_images: list[Segment]
    layout: Layout


class MicroBatchRunner:
    """Launches the kernels from Python, or replays them from CUDA graphs, as one plan says."""

    def __init__(self, model: Model, resolved: ResolvedPlan) -> None:
        self.model, self.resolved = model, resolved
        self.graphs: Graphs | None = None
        self._stored: dict[int, list[Tensor]] = {}  # the trunk's keys and values
        self._prepared: _LaidOut | None = None
        self._offload: list[Tensor] | None = None
        if resolved.offload == "all":
            shape, storage = (resolved.capacity, model.backend.architecture.hidden_size), model.storage
            count = resolved.recomputed if storage.device.type == "cuda" else 0
            self._offload = [torch.empty(shape, dtype=storage.dtype, pin_memory=True) for _ in range(count)]
        with form(resolved.form):
            head = model.network.head
            self._fp8_head = head.in_fp8() if resolved.fp8_head and head.gradient is None else None
        self.used = torch.zeros(())  # the sum of the experts' usage, since the caller last cleared it
        if usage := model.storage.usage:
            usage.repeats, self.used = usage.latest.new_zeros(resolved.capacity + 16), usage.latest.double()
            architecture = model.backend.architecture
            usage.layers = architecture.last_kv_layer if resolved.skips else architecture.layers

    def warm_up(self, also: Callable[[], None]) -> None:
        """Compile all kernels at once, `also`'s too, and capture the largest graph. Leaves garbage in the gradients."""
        # With no attention of strop's it is transformers' code, which may branch on values: garbage while compiling.
        if self.resolved.eager or "triton" not in self.model.backend.attention_kernels:
            return
        sequences = [TokenSequence.unmasked(np.array(ids)) for ids in ([0, 0, 0], [0, 1])]
        forests = [merged(sequences) if self.resolved.share else Forest.unmerged(sequences)]
        if self.resolved.trunk:
            forests.append(Forest([TokenSequence.unmasked(np.zeros(1, int))], [0], 1, "store"))
            forests += [Forest(sequences[:1], [0], 1, role) for role in ("read", "backward")]
        with compiling(), on_capture_stream() if self.resolved.graphs else nullcontext():
            # On the capture stream, since cuBLAS sets up each stream on first use, which a graph cannot record.
            for forest in forests:
                self._run(forest, Task(Supervised(), 1.0))
            also()
        self._stored.clear()
        torch.cuda.empty_cache()
        if self.resolved.graphs:
            self.graphs, tokens = Graphs(self.model, self.resolved, self._offload), self.resolved.capacity
            loss_mask = np.arange(tokens - 1) < tokens * self.resolved.supervised
            longest = TokenSequence(np.zeros(tokens - 1, int), loss_mask)
            self.capture(Forest.unmerged([longest, TokenSequence.unmasked(np.zeros(1, int))]))

    def capture(self, forest: Forest) -> None:
        """The graphs of this micro-batch's own size."""
        if self.graphs:
            with form("triton"), torch.no_grad():
                self.graphs(*self._inputs(forest, None), replay=False)

    def prepare(self, forest: Forest) -> None:
        """Do now the host's work for what is likely to be the next micro-batch."""
        self._prepared = self._laid_out(forest, self.graphs)

    def __call__(self, forest: Forest, task: Task) -> Tensor:
        """Its loss, how many targets are the likeliest token, and its part of the loss's totals."""
        with form(self.resolved.form):
            sums = self._run(forest, task)
        if forest.role == "backward":
            self._stored.clear()
        return sums

    def _run(self, forest: Forest, task: Task) -> Tensor:
        # A held-out loss is that of the model as chat and export have it, with activations not rounded to FP8.
        exact = self.model.storage.fp8_inputs and task.held_out
        training = task.scale is not None and forest.role != "store"
        with torch.set_grad_enabled(training), no_fp8_inputs() if exact else nullcontext():
            graphs = self.graphs if fp8_inputs_enabled() else None  # as they were when the graphs were captured
            embedded, layout = self._inputs(forest, graphs)
            if graphs:
                output = graphs(embedded, layout)
            else:
                output = self.model(embedded, layout, self.resolved.recomputed, self._offload)
        del embedded
        if forest.role == "store":
            return output.new_zeros(task.width, dtype=torch.float64)
        if usage := self.model.storage.usage:
            self.used += usage.latest  # before any layer is recomputed
            if task.scale is not None and usage.coefficient:
                usage.aim(usage.latest if task.usage is None else task.usage, task.scale * task.loss.denominator)
        hidden, targets = output.data, forest.supervision  # worked out while the GPU is busy
        rows = targets.predictors - forest.past
        if layout.needed is not None:
            rows = layout.needed.searchsorted(targets.predictors)
        indices = send(rows, hidden.device)
        predictors = hidden[indices]
        sums = self._loss(predictors, forest, task)
        if training:
            scatter = hidden.index_add_ if any(forest.depths) else hidden.index_copy_
            hidden.zero_()
            scatter(0, indices, predictors)
            del predictors
            backward([output], [hidden])
        return sums

    def _inputs(self, forest: Forest, graphs: Graphs | None) -> tuple[list[Tensor], Layout]:
        ahead, self._prepared = self._prepared, None
        _, ids, with_images, layout = ahead if ahead and ahead.forest is forest else self._laid_out(forest, graphs)
        if usage := self.model.storage.usage:
            usage.repeats[: len(ids)].copy_(pinned(repeats(forest, len(ids)), usage.repeats.device), non_blocking=True)
            usage.latest.zero_()
        return self.model.embed(ids, with_images), layout

    def _laid_out(self, forest: Forest, graphs: Graphs | None) -> _LaidOut:
        """Padded to a size that the `graphs` have, if they have one that will do."""
        resolved, device = self.resolved, self.model.storage.device
        size = resolved.padded(forest.lengths)
        if graphs and resolved.kernel(forest.lengths) != "cudnn":
            size = graphs.rows_for(size, last_layers=False, at_most=resolved.capacity)
        ids, lengths, depths = stream(forest, size - forest.past)
        # If the data has any images, a micro-batch without them has the same inputs, so that all take one graph.
        has_images = resolved.image_tokens or any(each.images for each in forest.sequences)
        with_images = segments(forest, len(ids)) if has_images else []
        image_rows = layout_rows(self.model.backend.architecture, with_images)
        layout = Layout.of(lengths, depths, resolved.kernel(forest.lengths), device, resolved.share, image_rows)
        if forest.role:
            layout = replace(layout, trunk=Trunk(forest.role, self._stored))
        if forest.past:
            layout = layout.attending(np.arange(forest.past, sum(lengths)))
        if forest.role in ("read", "backward") and resolved.attention == "cudnn":
            layout = replace(layout, dense=forest.trunk // 256 * 256)  # rounded, so that few sizes need a plan
        if resolved.skips:
            needed = np.zeros(len(ids), bool)
            needed[forest.supervision.predictors - forest.past] = True
            count = int(np.count_nonzero(needed))  # made up to the size of a graph
            size = min(resolved.padded([max(count, 1)]), len(ids))
            size = graphs.rows_for(size, last_layers=True, at_most=len(ids)) if graphs else size
            needed[np.flatnonzero(~needed)[: size - count]] = True
            layout = replace(layout, needed=np.flatnonzero(needed) + forest.past)
        return _LaidOut(forest, pinned(ids, device), with_images, layout)

    def _loss(self, rows: Tensor, forest: Forest, task: Task) -> Tensor:
        """Given a scale, this overwrites `rows`, the head's input for each distinct target, with their gradient."""
        head, scale = self.model.network.head, task.scale
        if self.resolved.fp8_head and scale is not None:
            head = self._fp8_head or head.in_fp8()  # one that is trained is rounded anew
        head = head.at_temperature(task.loss.temperature)
        targets = _targets(forest, task, rows.device)
        score = partial(task.loss.through_head, rows, head, targets, self.resolved.loss_rows)

        def loss(logprobs: Tensor) -> Tensor:
            return task.loss(targets.by_token(logprobs), targets)

        if scale is None:
            logprobs, correct = score()
        elif head.gradient is None:  # a row's gradient can wait for its coefficient
            logprobs, correct = score(scale)
            rows *= coefficients(loss, logprobs)[:, None]
        else:  # the head's own gradient sums over the rows, so the coefficients must come first
            first = rows.new_zeros(len(rows), dtype=torch.float32) if task.loss.linear else score()[0]
            logprobs, correct = score(scale, coefficients(loss, first))
        sums = torch.stack([loss(logprobs).double(), targets.by_token(correct).sum().double()])
        return torch.cat([sums, task.loss.totals(targets.by_token(logprobs), targets)]) if task.loss.width else sums


def _targets(forest: Forest, task: Task, device: torch.device) -> Targets:
    supervised = forest.supervision
    indices, weights = (None if x is None else send(x, device) for x in (supervised.indices, supervised.weights))
    targets = Targets(send(supervised.ids, device), indices, weights)
    if not task.loss.width:
        return targets
    starts, counts = np.cumsum([0, *(each.supervised for each in task.loss.sequences)]), np.array(supervised.counts)
    # Targets within a stored prefix belong to another micro-batch.
    firsts = np.array([starts[x.index] + x.loss_mask[1 : forest.past + 1].sum() for x in forest.sequences])
    places = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    owners = np.repeat([each.index for each in forest.sequences], counts)
    return replace(targets, owners=send(owners, device), places=send(places, device), known=task.known)
