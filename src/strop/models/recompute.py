"""Layers that keep only their input, and are run again in the backward pass.

torch.utils.checkpoint does the same, but takes seconds to import and cannot prefetch from host memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from strop.kernels.copies import start_copy, wait_for_copies

# For each recomputed layer, pinned memory that its input waits in; or None, if the inputs stay on the GPU.
Offload = Sequence[Tensor] | None
_Layer = Callable[..., tuple[Tensor, ...]]


class Recomputation:
    """Runs one micro-batch's layers in order."""

    def __init__(self, offload: Offload = None) -> None:
        self.buffers = iter(offload or ())
        self.latest: _Offloaded | None = None

    def __call__(self, layer: _Layer, stream: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        if not torch.is_grad_enabled():
            return layer(stream, *others)
        if (buffer := next(self.buffers, None)) is not None:
            self.latest = _Offloaded(stream.detach(), buffer, self.latest)
        # The adapters inside need the backward pass even if no input does.
        outputs = _Recomputed.apply(layer, self.latest, stream.new_empty(0).requires_grad_(), stream, *others)
        if self.latest:
            wait_for_copies()  # before the stream's memory is given to anything else
        return outputs


def backward(outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """`torch.autograd.backward`, on this thread, whose choice of kernels is the one that counts."""
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        if (seed := _Seed.apply(gradients, *outputs)).requires_grad:
            seed.backward()


class _Seed(torch.autograd.Function):
    """A scalar with the given gradients. Handed them, autograd imports sympy to compare shapes: half a second."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor], *outputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return outputs[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.__dict__.pop("gradients")


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: _Layer, offloaded: "_Offloaded | None", _: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.layer, ctx.offloaded = layer, offloaded
        ctx.save_for_backward(*inputs[bool(offloaded) :])
        return layer(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = [ctx.offloaded.take(), *ctx.saved_tensors] if ctx.offloaded else ctx.saved_tensors
        inputs = [x.detach().requires_grad_(wanted) for x, wanted in zip(saved, ctx.needs_input_grad[3:], strict=True)]
        with torch.enable_grad():
            backward(ctx.layer(*inputs), gradients)
        return None, None, None, *(x.grad for x in inputs)


class _Offloaded:
    """A tensor in host memory. Both copies run during a layer's compute."""

    def __init__(self, x: Tensor, buffer: Tensor, earlier: "_Offloaded | None") -> None:
        self.earlier, self.device = earlier, x.device
        self.on_host = start_copy(x, buffer[: len(x)])
        self.on_gpu: Tensor | None = None

    def fetch(self) -> Tensor:
        if self.on_gpu is None:
            self.on_gpu = start_copy(self.on_host, torch.empty_like(self.on_host, device=self.device))
        return self.on_gpu

    def take(self) -> Tensor:
        x, self.on_gpu = self.fetch(), None
        wait_for_copies()
        if self.earlier:
            self.earlier.fetch()
        return x
