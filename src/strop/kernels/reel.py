"""A CUDA graph with gaps, for work whose launches depend on the documents' lengths."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

Lengths = tuple[int, ...]
_recording: ContextVar["Reel | None"] = ContextVar("recording", default=None)


def by_lengths(work: Callable[..., None], lengths: Lengths, *tensors: Tensor) -> None:
    """`work(lengths, *tensors)`, which leaves its results in them. A reel does it at each replay, on that pass's."""
    if reel := _recording.get():
        reel.leave_gap(work, tensors)
    else:
        work(lengths, *tensors)


class Reel:
    """Graphs in one memory pool, and between each two some work that Python launches."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._gaps: list[tuple[Callable[..., None], list[Tensor]]] = []
        self._open: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        # torch.cuda.graph would also collect garbage and empty the allocator's cache, each time.
        token = _recording.set(self)
        try:
            self._begin()
            yield
        finally:
            _recording.reset(token)
            self._end()

    def leave_gap(self, work: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
        self._end()
        self._gaps.append((work, list(map(_at_same_address, tensors))))
        self._begin()

    def replay(self, lengths: Lengths) -> None:
        self._graphs[0].replay()
        for (work, tensors), graph in zip(self._gaps, self._graphs[1:], strict=True):
            work(lengths, *tensors)
            graph.replay()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = graph

    def _end(self) -> None:
        if graph := self._open:
            self._open = None
            graph.capture_end()
            self._graphs.append(graph)


def _at_same_address(x: Tensor) -> Tensor:
    """x without a claim on its memory, as a graph has it. The pool keeps that, and uses it again later in the pass."""
    whole = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(whole.data_ptr(), x.device, whole.nbytes())
    return x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
