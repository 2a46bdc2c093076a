"""The norm of each of the delta rule's heads, and its gate.

y = n * weight * z * s          n = x / sqrt(mean(x^2) + eps)          s = sigmoid(z)
dz = dy * n * weight * s * (1 + z * (1 - s))          dx as in norm.py, from g = dy * weight * z * s
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.launch import Float, Int, Pointer, blocks, kernel, launch, power_of_two, tl, tuned
from strop.kernels.learned import partial_sums, summed
from strop.kernels.norm import norm_plain
from strop.kernels.room import roomy

_TILE = 16


def gated_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x is [tokens, heads, size]; z and the result are [tokens, heads * size]."""
    if tuned():
        return _GatedNorm.apply(x.contiguous(), z, weight, eps)
    return norm_plain(x, weight, eps).flatten(1) * torch.nn.functional.silu(z)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = roomy(z, z.shape[1])
        _launch(x, z, weight, y, (None, None, None), eps)
        ctx.save_for_backward(x, z, weight)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, z, weight = ctx.saved_tensors
        dx, dz = torch.empty_like(x), z.new_empty(z.shape)
        shares = partial_sums(x, blocks(len(x) * x.shape[1], _TILE), len(weight), ctx.needs_input_grad[2])
        _launch(x, z, weight, dy, (dx, dz, shares), ctx.eps)
        return dx, dz, summed(shares), None


def _launch(x: Tensor, z: Tensor, weight: Tensor, y: Tensor, gradients: tuple[Tensor | None, ...], eps: float) -> None:
    tokens, heads, size = x.shape
    launch(
        _gated_norm, (blocks(tokens * heads, _TILE),), x, z, weight, y, *gradients, tokens, z.stride(0), y.stride(0),
        eps, HEADS=heads, SIZE=size, PADDED=power_of_two(size), TILE=_TILE,
    )  # fmt: skip


@kernel
def _gated_norm(
    x_in: Pointer, z_in: Pointer, weight: Pointer, y: Pointer, dx: Pointer, dz: Pointer, d_weight: Pointer, tokens: Int,
    z_stride: Int, y_stride: Int, eps: Float, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Stores y; or given dx and dz, reads its gradient there and stores those."""
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    row, columns = (index // HEADS).to(tl.int64), tl.arange(0, PADDED)[None, :]
    own, in_row = index.to(tl.int64) * SIZE + columns, index % HEADS * SIZE + columns
    inside = (row < tokens) & (columns < SIZE)
    x = tl.load(x_in + own, inside, 0.0).to(tl.float32)
    z = tl.load(z_in + row * z_stride + in_row, inside, 0.0).to(tl.float32)
    w = tl.load(weight + index * 0 + columns, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    n, s = x * inverse, tl.sigmoid(z)
    if dx is None:
        tl.store(y + row * y_stride + in_row, n * w * z * s, inside)
    else:
        dy = tl.load(y + row * y_stride + in_row, inside, 0.0).to(tl.float32)
        g = dy * w * z * s
        tl.store(dx + own, (g - n * (tl.sum(g * n, 1, keep_dims=True) / SIZE)) * inverse, inside)
        tl.store(dz + own, dy * n * w * s * (1 + z * (1 - s)), inside)
        if d_weight is not None:
            share = tl.sum(dy * n * z * s, 0, keep_dims=True)
            tl.store(d_weight + tl.program_id(0).to(tl.int64) * SIZE + columns, share, columns < SIZE)
