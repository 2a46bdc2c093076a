"""The model as CUDA graphs, so that a small one does not wait on Python."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from strop.job.resolved import ResolvedPlan
from strop.kernels.attention import attend
from strop.kernels.launch import form, round_up
from strop.kernels.layout import MAX_ROWS, Layout, Queries
from strop.kernels.piecewise import PiecewiseGraph, on_capture_stream
from strop.models.model import Model
from strop.models.native.decoder import in_parts
from strop.models.native.mixers import Context
from strop.models.recompute import Offload, backward
from strop.runtime.coroutine import Coroutine

_MAX_PADDING = 3  # times its rows. Rather than run in a larger graph still, a micro-batch waits for its own.
_Function = Callable[[Sequence[Tensor], Sequence[Tensor], Layout], list[Tensor]]


class Graphs:
    """Stands in for the model. The loss has as many rows as there are targets, so it stays outside.

    Where tokens skip the last layers, those layers have graphs of their own, by the number of tokens that go on. The
    one layer that depends on both numbers is launched from Python.

    A capture can take as long as several steps. So a micro-batch whose size has no graph yet is padded to a larger one,
    and its own is captured while the host waits for the GPU.
    """

    def __init__(self, model: Model, resolved: ResolvedPlan, offload: Offload = None) -> None:
        self.model, self.resolved, self.offload = model, resolved, offload
        self.parts: dict[tuple[range, int], _Graphed] = {}
        self._latest: dict[bool, _Graphed] = {}  # by whether it is of the last layers
        self._capture: Coroutine | None = None
        self._cancel: Callable[[], Any] = lambda: None

    def __call__(self, embedded: Sequence[Tensor], layout: Layout, replay: bool = True) -> Tensor:
        """Without `replay`, this only captures what is missing, and returns garbage."""
        return in_parts(partial(self._part, replay), self.model.backend.architecture, embedded, Context(layout))

    def rows_for(self, rows: int, last_layers: bool, at_most: int) -> int:
        """The size to run in, for a micro-batch that would best have so many rows."""
        graphed = self._latest.get(last_layers)
        if not graphed or not rows < (size := graphed.holding(rows)) <= min(_MAX_PADDING * rows, at_most):
            return rows
        graphed.padded[rows] += 1
        return size

    def capture_while_waiting(self) -> None:
        """If a graph is missing, wait for the GPU, and go on with its capture meanwhile."""
        missing = [(graphed, rows) for graphed in self._latest.values() for rows in graphed.padded]
        if missing and not self._capture:
            graphed, rows = max(missing, key=lambda each: each[0].saving(each[1]))
            self._capture = Coroutine(partial(graphed.capture_on_thread, rows))
            self._cancel = weakref.finalize(self, self._capture.cancel)  # its thread would keep the model in memory
        if capture := self._capture:
            capture.run_during(torch.cuda.current_stream().synchronize)
            if capture.done:
                self._end_capture()

    def _end_capture(self) -> None:
        self._cancel()
        self._capture = None

    def _part(
        self, replay: bool, layers: range, carried: Sequence[Tensor], embedded: Sequence[Tensor], context: Context
    ) -> list[Tensor]:
        model, skips, recomputed, offload = self.model, self.resolved.skips, self.resolved.recomputed, self.offload

        def run(carried: Sequence[Tensor], embedded: Sequence[Tensor], layout: Layout) -> list[Tensor]:
            if not skips:
                return [model(embedded, layout, recomputed, offload)]
            return model.part(layers, carried, embedded, Context(layout), recomputed, offload)

        if context.rows is not None:
            return model.part(layers, carried, embedded, context, recomputed, offload)
        if (key := (layers, len(embedded))) not in self.parts:  # images may add an input
            self.parts[key] = _Graphed(run, model, self.resolved, [*carried, *embedded], len(carried))
        graphed, layout, rows = self.parts[key], context.layout, len(embedded[0])
        self._latest[layers.start > 0] = graphed
        if layout.kernel != "cudnn":
            graphed.usual = layout
        if _key(rows, layout) not in graphed.pairs:
            self._end_capture()  # which holds memory of the pool
            graphed.capture(rows, layout)
        if not replay:
            return [x[:rows] for x in graphed.outputs]
        # The adapters inside need the backward pass even if no input does.
        return list(_Replay.apply(graphed, layout, torch.empty(0, requires_grad=True), *carried, *embedded))


def _key(rows: int, layout: Layout) -> tuple[int, str, int]:
    return rows, layout.kernel, len(layout.table)


class _Graphed:
    """A forward and a backward graph of one function, for each number of rows.

    All share one memory pool, and fixed buffers for what goes in and out. The largest should be captured first, so that
    the others fit in its memory. Any carried keys and values keep their buffers' length, whatever the rows.
    """

    def __init__(
        self, run: _Function, model: Model, resolved: ResolvedPlan, like: Sequence[Tensor], carried: int
    ) -> None:
        self.run, self.model, self.resolved, self.carried = run, model, resolved, carried
        self.inputs = [x.new_zeros(resolved.capacity, *x.shape[1:]) for x in like]
        self.outputs: list[Tensor] = []
        # The layout's table, then the queries' indices and ranks.
        self.table = like[0].new_zeros(MAX_ROWS + 2, round_up(resolved.capacity + 1, 16), dtype=torch.int32)
        self.pool = torch.cuda.graph_pool_handle()
        self.pairs: dict[tuple[int, str, int], tuple[PiecewiseGraph, PiecewiseGraph]] = {}
        self.usual: Layout | None = None  # of a micro-batch that could be of any size
        self.padded: Counter[int] = Counter()  # how often each size that has no graph has run in a larger one

    def holding(self, rows: int) -> int:
        """The smallest size for so many rows of any layout, or 0."""
        return min((size for size, kernel, _ in self.pairs if size >= rows and kernel != "cudnn"), default=0)

    def saving(self, size: int) -> int:
        """The rows of padding that a graph of this size would have saved."""
        return sum(n * max(self.holding(rows) - size, 0) for rows, n in self.padded.items() if rows <= size)

    def load(self, inputs: Sequence[Tensor], layout: Layout) -> None:
        height, tokens = layout.table.shape
        self.table[:height, :tokens].copy_(layout.table)
        for buffer, x in zip(self.inputs, inputs, strict=True):
            buffer[: len(x)].copy_(x)
        if queries := layout.queries:  # no query sees the keys past the end of the stream
            self.table[:height, tokens:], self.table[-1, tokens:] = 0, len(queries.indices)
            self.table[-2, : len(queries.indices)], self.table[-1, : tokens + 1] = queries.indices, queries.ranks
            for buffer in self.inputs[1 : self.carried]:
                buffer[tokens:] = 0

    def capture(self, rows: int, layout: Layout, coroutine: Coroutine | None = None) -> None:
        lengths, height = layout.lengths if layout.kernel == "cudnn" else (), len(layout.table)
        fixed = Layout(layout.kernel, self.table[:height, :rows], layout.may_branch, lengths)
        if layout.queries:
            queries = Queries(cast(Any, None), self.table[-2, :rows], self.table[-1])
            fixed = replace(fixed, table=self.table[:height, : self.resolved.capacity], queries=queries)
        with form("triton"), on_capture_stream(), torch.enable_grad():
            self._set_up_cudnn(fixed)
            self.pairs[_key(rows, layout)] = self._capture(rows, fixed, coroutine)
        self.padded.pop(rows, None)

    def capture_on_thread(self, rows: int, coroutine: Coroutine) -> None:
        assert self.usual
        # Steps overwrite what a paused capture has saved, which autograd would refuse if it had no hooks.
        with torch.cuda.device_of(self.table), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            if self.table.is_cuda:
                with on_capture_stream():  # cuBLAS sets up each thread on first use, which a graph cannot record
                    torch.cuda.current_blas_handle()
            self.capture(rows, self.usual, coroutine)

    def _capture(self, rows: int, layout: Layout, coroutine: Coroutine | None) -> tuple[PiecewiseGraph, PiecewiseGraph]:
        inputs = [(x if 0 < index < self.carried else x[:rows]).data for index, x in enumerate(self.inputs)]
        carried = [x.requires_grad_() for x in inputs[: self.carried]]
        forward, back = PiecewiseGraph(self.pool, coroutine), PiecewiseGraph(self.pool, coroutine)
        with forward.capturing():
            outputs = self.run(carried, inputs[self.carried :], layout)
            self.outputs = self.outputs or [x.new_empty(self.resolved.capacity, *x.shape[1:]) for x in outputs]
            buffers = [buffer[:rows].data.copy_(x.data) for buffer, x in zip(self.outputs, outputs, strict=True)]
        with back.capturing():  # each buffer is overwritten with its gradient
            backward(outputs, buffers)
            for x in carried:
                x.data.copy_(cast(Tensor, x.grad))
        return forward, back

    def _set_up_cudnn(self, layout: Layout) -> None:
        """Run its attention once, if such a micro-batch uses it: a graph cannot record the first call."""
        attentions, like = self.model.backend.architecture.attentions, self.model.network.head.weight
        for config in [each for each in attentions if layout.uses_cudnn(each.head_dim, each.window)][-1:]:
            counts, tokens = (config.heads, config.kv_heads, config.kv_heads), len(layout.starts)
            q, k, v = (like.new_zeros(tokens, count, config.head_dim, requires_grad=True) for count in counts)
            out = attend(q, k, v, layout, None, config.scale or config.head_dim**-0.5)
            backward([out], [out.data])
            del q, k, v, out
            torch.cuda.empty_cache()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, layout: Layout, _: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows = len(inputs[0])
        forward, ctx.graph = graphed.pairs[_key(rows, layout)]
        graphed.load(inputs, layout)
        forward.replay(layout)
        ctx.graphed, ctx.layout, ctx.lengths = graphed, layout, list(map(len, inputs))
        return tuple(x[:rows].data for x in graphed.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        for buffer, gradient in zip(ctx.graphed.outputs, gradients, strict=True):
            if gradient.data_ptr() != buffer.data_ptr():
                buffer[: len(gradient)].copy_(gradient)
        ctx.graph.replay(ctx.layout)
        inputs = zip(ctx.graphed.inputs, ctx.lengths, ctx.needs_input_grad[3:], strict=True)
        return None, None, None, *(x[:rows].data if wanted else None for x, rows, wanted in inputs)
