"""The residual sum and the RMS norm that follows it.

    h = stream + update          n = h / sqrt(mean(h^2) + eps)          y = n * weight

With g = dy * weight:

    d stream = d update = dh + (g - n * mean(g * n)) / sqrt(mean(h^2) + eps)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.launch import Float, Int, Pointer, kernel, launch, power_of_two, tl, tuned
from strop.kernels.room import roomy


def add_norm(stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The new residual stream, and its norm."""
    if tuned():
        return _AddNorm.apply(stream, update, weight, eps)
    stream = stream if update is None else stream + update
    return stream, norm_plain(stream, weight, eps)


def norm_plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        tokens, width = stream.shape
        h, y = stream if update is None else torch.empty_like(stream), roomy(stream, width)
        launch(_forward, (tokens,), stream, update, weight, h, y, y.stride(0), eps, **_shape(width))
        ctx.save_for_backward(h, weight)
        ctx.eps = eps
        ctx.set_materialize_grads(False)
        return h, y

    @staticmethod
    def backward(ctx: Any, dh: Tensor | None, dy: Tensor) -> tuple[Tensor | None, ...]:
        h, weight = ctx.saved_tensors
        tokens, width = h.shape
        out = roomy(h, width)
        strides = 0 if dh is None else dh.stride(0), dy.stride(0), out.stride(0)
        launch(_backward, (tokens,), h, weight, dh, dy, out, *strides, ctx.eps, **_shape(width))
        return out, out if ctx.needs_input_grad[1] else None, None, None


def _shape(width: int) -> dict[str, int]:
    block = power_of_two(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@kernel
def _forward(
    stream: Pointer, update: Pointer, weight: Pointer, h_out: Pointer, y_out: Pointer, y_stride: Int, eps: Float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    h = tl.load(stream + row * WIDTH + columns, inside, 0.0)
    if update is not None:
        h += tl.load(update + row * WIDTH + columns, inside, 0.0)
        tl.store(h_out + row * WIDTH + columns, h, inside)
    h = h.to(tl.float32)
    y = h * tl.rsqrt(tl.sum(h * h) / WIDTH + eps) * tl.load(weight + columns, inside).to(tl.float32)
    tl.store(y_out + row * y_stride + columns, y, inside)


@kernel
def _backward(
    h_in: Pointer, weight: Pointer, dh: Pointer, dy: Pointer, out: Pointer,
    dh_stride: Int, dy_stride: Int, out_stride: Int, eps: Float, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    h = tl.load(h_in + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    g = tl.load(dy + row * dy_stride + columns, inside, 0.0).to(tl.float32)
    through = 0.0 if dh is None else tl.load(dh + row * dh_stride + columns, inside, 0.0).to(tl.float32)
    g *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(h * h) / WIDTH + eps)
    n = h * inverse
    tl.store(out + row * out_stride + columns, through + (g - n * (tl.sum(g * n) / WIDTH)) * inverse, inside)
