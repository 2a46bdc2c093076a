"""Piecewise CUDA graph: captured segments, with eager calls between them for launches that depend on the layout."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

from strop.kernels.copies import wait_for_copies
from strop.runtime.coroutine import Coroutine

_MIN_LAUNCHES = 16  # between two pauses of a capture, since each segment costs a launch at every replay
_capturing: ContextVar["PiecewiseGraph | None"] = ContextVar("capturing", default=None)


def call_eagerly(function: Callable[..., None], layout: Any, *tensors: Tensor) -> None:
    """Call `function(layout, *tensors)`, which writes in place. Under capture, defer it to each replay's layout."""
    if graph := _capturing.get():
        graph.add_eager_call(function, tensors)
    else:
        function(layout, *tensors)


def before_launch() -> None:
    if graph := _capturing.get():
        graph.pause_if_due()


class PiecewiseGraph:
    """CUDA graphs that share one memory pool, with any eager call between each and the next.

    A `coroutine` that captures it ends a segment to pause, so that no capture is open while its owner runs.
    """

    def __init__(self, pool: Any, coroutine: Coroutine | None = None) -> None:
        self._pool, self._coroutine = pool, coroutine
        self._steps: list[Callable[[Any], None]] = []
        self._open: torch.cuda.CUDAGraph | None = None
        self._launches, self._collects = 0, False

    @contextmanager
    def capturing(self) -> Iterator[None]:
        # torch.cuda.graph would also collect garbage and empty the allocator's cache, each time.
        token = _capturing.set(self)
        try:
            self._begin()
            yield
        finally:
            _capturing.reset(token)
            graph = self._end()
        graph.instantiate()

    def add_eager_call(self, function: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
        self._end().instantiate()
        aliases = list(map(_weak_alias, tensors))
        self._steps.append(lambda layout: function(layout, *aliases))
        self._begin()

    def pause_if_due(self) -> None:
        self._launches += 1
        if self._coroutine and self._coroutine.must_pause and self._launches > _MIN_LAUNCHES:
            graph, self._launches = self._end(), 0
            self._coroutine.pause()
            graph.instantiate()  # which takes a while, so the owner does not wait for it
            self._begin()

    def replay(self, layout: Any) -> None:
        for step in self._steps:
            step(layout)

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open, self._collects = graph, gc.isenabled()
        gc.disable()  # the collector could destroy an old graph, which CUDA does not allow during a capture

    def _end(self) -> Any:
        graph, self._open = self._open, None
        if graph:
            try:
                wait_for_copies()
                graph.capture_end()
            finally:
                if self._collects:
                    gc.enable()
            self._steps.append(lambda _: graph.replay())
        return graph


def _weak_alias(x: Tensor) -> Tensor:
    """A non-owning alias of x, as a graph holds it. The pool keeps the memory, and reuses it later in the graph."""
    owned = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), x.device, owned.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def on_capture_stream() -> Iterator[None]:
    """Work on the stream that graphs are recorded on, in order with the current stream's work."""
    _capture_stream().wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(_capture_stream()):
            yield
    finally:  # a caller that ran out of memory goes on, and frees tensors that this stream may still be writing
        torch.cuda.current_stream().wait_stream(_capture_stream())
