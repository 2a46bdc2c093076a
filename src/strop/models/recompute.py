"""Layers that keep only their input, and are run again in the backward pass.

torch.utils.checkpoint does the same, but takes seconds to import and cannot prefetch from host memory.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor


class Recomputation:
    """Runs one pass's layers in order. With `offload`, their inputs wait in host memory."""

    def __init__(self, offload: bool) -> None:
        self.offload = offload
        self.latest: _Parked | None = None

    def __call__(self, layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return layer(x)
        # The adapters inside need the backward pass even if x does not.
        wanted = x.new_empty(0).requires_grad_()
        if self.offload and x.is_cuda:
            self.latest = _Parked(x.detach(), self.latest)
        y = _Recomputed.apply(x, wanted, layer, self.latest)
        if self.latest:
            _wait_for_copies()  # before x's memory is given to anything else
        return y


def backward(y: Tensor, dy: Tensor) -> None:
    """`y.backward(dy)`, on this thread, whose choice of kernels is the one that counts."""
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        _Seed.apply(y, dy).backward()


class _Seed(torch.autograd.Function):
    """A scalar whose gradient is dy. Given dy itself, `backward` imports sympy to compare shapes: half a second."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, dy: Tensor) -> Tensor:
        ctx.dy = dy
        return y.new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.__dict__.pop("dy"), None


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, layer: Callable[[Tensor], Tensor], parked: "_Parked | None") -> Tensor:
        ctx.layer, ctx.parked = layer, parked
        ctx.save_for_backward(None if parked else x)
        return layer(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.parked.take() if ctx.parked else ctx.saved_tensors[0].detach()
        with torch.enable_grad():
            y = ctx.layer(x.requires_grad_(ctx.needs_input_grad[0]))
        if y.requires_grad:
            backward(y, dy)
        return x.grad, None, None, None


class _Parked:
    """A tensor in host memory. Both copies run beside a layer's arithmetic, on a stream of their own."""

    def __init__(self, x: Tensor, earlier: "_Parked | None") -> None:
        self.earlier, self.device = earlier, x.device
        self.on_host = _copy(x, torch.empty(x.shape, dtype=x.dtype, pin_memory=True))
        self.on_card: Tensor | None = None

    def fetch(self) -> Tensor:
        if self.on_card is None:
            self.on_card = _copy(self.on_host, torch.empty_like(self.on_host, device=self.device))
        return self.on_card

    def take(self) -> Tensor:
        x, self.on_card = self.fetch(), None
        _wait_for_copies()
        if self.earlier:
            self.earlier.fetch()
        return x


@cache
def _copies() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _copy(source: Tensor, target: Tensor) -> Tensor:
    _copies().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_copies()):
        return target.copy_(source, non_blocking=True)


def _wait_for_copies() -> None:
    torch.cuda.current_stream().wait_stream(_copies())
