"""The decoder as CUDA graphs, so that a small model does not wait on Python."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from strop.kernels.attention import Layout, attend
from strop.models.decoder import Decoder
from strop.models.recompute import backward


class Graphs:
    """A forward and a backward graph for each size of pass. The loss runs between them, on however many rows it has.

    All share one memory pool, and fixed buffers for what goes in and out. The largest is captured first, so that the
    others fit in its memory.
    """

    def __init__(self, model: Decoder, most_tokens: int) -> None:
        self.model = model
        self.embedded, self.hidden = model.head.new_zeros(2, most_tokens, model.head.shape[1])
        self.bounds = [model.head.new_zeros(most_tokens, dtype=torch.int32) for _ in range(2)]
        self.pool = torch.cuda.graph_pool_handle()
        self.pairs: dict[tuple[int, str], tuple[torch.cuda.CUDAGraph, torch.cuda.CUDAGraph]] = {}

    def forward(
        self, embedded: Tensor, bounds: Sequence[Tensor], kernel: str, lengths: tuple[int, ...]
    ) -> tuple[Tensor, Callable[[], None]]:
        tokens = len(embedded)
        for buffer, values in zip([self.embedded, *self.bounds], [embedded, *bounds], strict=True):
            buffer[:tokens].copy_(values)
        there, back = self.captured(tokens, kernel, lengths)
        there.replay()
        return self.hidden[:tokens], back.replay

    def captured(
        self, tokens: int, kernel: str, lengths: tuple[int, ...]
    ) -> tuple[torch.cuda.CUDAGraph, torch.cuda.CUDAGraph]:
        if (tokens, kernel) not in self.pairs:
            layout = Layout(self.bounds[0][:tokens], self.bounds[1][:tokens], kernel, lengths)
            there, back, hidden = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), self.hidden[:tokens].data
            with on_capture_stream(), torch.enable_grad():
                if kernel == "cudnn":
                    self._plan_attention(layout)
                with self._recording(there):
                    output = self.model(self.embedded[:tokens], layout)
                    hidden.copy_(output.data)
                with self._recording(back):
                    backward(output, hidden)
            self.pairs[tokens, kernel] = there, back
        return self.pairs[tokens, kernel]

    def _plan_attention(self, layout: Layout) -> None:
        """Let cuDNN set itself up for this shape, which a graph cannot record."""
        heads = self.model.layers[0].heads
        shapes = [(len(layout.starts), count, heads.size) for count in (heads.queries, heads.keys, heads.keys)]
        q, k, v = (self.hidden.new_zeros(shape, requires_grad=True) for shape in shapes)
        out = attend(q, k, v, layout, None)
        backward(out, out.data)
        del out
        torch.cuda.empty_cache()

    @contextmanager
    def _recording(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        # torch.cuda.graph would also collect garbage and empty the allocator's cache, each time.
        graph.capture_begin(self.pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def on_capture_stream() -> Iterator[None]:
    """Work on the stream that graphs are recorded on, in order with the current stream's work."""
    _capture_stream().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_capture_stream()):
        yield
    torch.cuda.current_stream().wait_stream(_capture_stream())
