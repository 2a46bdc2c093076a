"""From the joined projection to queries, keys and values: an optional RMS norm of each head, then its rotation.

    [y1, y2] = [n1 * cos - n2 * sin, n2 * cos + n1 * sin]          n1, n2: the halves of the normed head

The backward pass rotates the other way, then goes through the norm as in norm.py.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from strop.kernels.launch import Float, Int, Pointer, blocks, kernel, launch, power_of_two, tl, tuned
from strop.kernels.norm import norm_plain
from strop.kernels.room import roomy


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    norms: Tensor | None  # [2, size]: the queries' weight and the keys'
    eps: float


def split_heads(joined: Tensor, heads: Heads, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, each [tokens, heads, size]. `rotation` is fp32 [tokens, size]: cosines, then sines."""
    if tuned():
        return _SplitHeads.apply(joined, heads, rotation)
    q, k, v = joined.unflatten(1, (-1, heads.size)).split([heads.queries, heads.keys, heads.keys], dim=1)
    if heads.norms is not None:
        q, k = norm_plain(q, heads.norms[0], heads.eps), norm_plain(k, heads.norms[1], heads.eps)
    cos, sin = rotation.to(joined.dtype)[:, None].chunk(2, dim=2)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)

    return rotate(q), rotate(k), v


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, heads: Heads, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (joined.new_empty(len(joined), n, heads.size) for n in (heads.queries, heads.keys, heads.keys))
        _launch(joined, None, q, k, v, heads, rotation)
        # Only the norm needs its input again.
        ctx.save_for_backward(None if heads.norms is None else joined, rotation)
        ctx.heads = heads
        return q, k, v

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, None, None]:
        joined, rotation = ctx.saved_tensors
        out = roomy(dq, (ctx.heads.queries + 2 * ctx.heads.keys) * ctx.heads.size)
        _launch(joined, out, dq.contiguous(), dk.contiguous(), dv.contiguous(), ctx.heads, rotation)
        return out, None, None


def _launch(
    joined: Tensor | None, gradient: Tensor | None, q: Tensor, k: Tensor, v: Tensor, heads: Heads, rotation: Tensor
) -> None:
    half = power_of_two(heads.size // 2)
    tile = min(power_of_two(heads.keys), max(1024 // half, 1))
    launch(
        _heads, (len(q) * (blocks(heads.queries, tile) + 2 * blocks(heads.keys, tile)),),
        joined, gradient, q, k, v, heads.norms, rotation, 0 if gradient is None else gradient.stride(0), heads.eps,
        QUERIES=heads.queries, KEYS=heads.keys, SIZE=heads.size, TILE=tile, HALF=half,
        num_warps=max(tile * half // 256, 1),
    )  # fmt: skip


@kernel
def _heads(
    joined: Pointer, gradient: Pointer, q: Pointer, k: Pointer, v: Pointer, norms: Pointer, rotation: Pointer,
    gradient_stride: Int, eps: Float,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """Forward: from `joined` to q, k and v. Given `gradient`, backward: from their gradients to that."""
    q_tiles: tl.constexpr = (QUERIES + TILE - 1) // TILE
    k_tiles: tl.constexpr = (KEYS + TILE - 1) // TILE
    row = (tl.program_id(0) // (q_tiles + 2 * k_tiles)).to(tl.int64)
    tile = tl.program_id(0) % (q_tiles + 2 * k_tiles)
    part = (tile >= q_tiles).to(tl.int32) + (tile >= q_tiles + k_tiles).to(tl.int32)  # 0, 1, 2: q, k, v
    count = tl.where(part == 0, QUERIES, KEYS)
    heads = tl.where(part == 0, tile, (tile - q_tiles) % k_tiles) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.arange(0, HALF)[None, :]
    in_head = columns < SIZE // 2
    inside = (heads < count) & in_head
    in_joined = (tl.where(part == 0, 0, QUERIES + (part - 1) * KEYS) + heads) * SIZE + columns
    own = tl.where(part == 0, q, tl.where(part == 1, k, v)) + (row * count + heads) * SIZE + columns

    if joined is not None:
        source = joined + row * (QUERIES + 2 * KEYS) * SIZE + in_joined
        x1 = tl.load(source, inside, 0.0).to(tl.float32)
        x2 = tl.load(source + SIZE // 2, inside, 0.0).to(tl.float32)
    if gradient is not None:
        d1 = tl.load(own, inside, 0.0).to(tl.float32)
        d2 = tl.load(own + SIZE // 2, inside, 0.0).to(tl.float32)
    # Values pass through: no turn, a weight of one, and no norm.
    turned = (heads < tl.where(part < 2, count, 0)) & in_head
    cos = tl.load(rotation + row * SIZE + heads * 0 + columns, turned, 1.0)
    sin = tl.load(rotation + row * SIZE + SIZE // 2 + heads * 0 + columns, turned, 0.0)
    if norms is not None:
        w1 = tl.load(norms + part * SIZE + heads * 0 + columns, turned, 1.0).to(tl.float32)
        w2 = tl.load(norms + part * SIZE + SIZE // 2 + heads * 0 + columns, turned, 1.0).to(tl.float32)
        inverse = tl.where(part < 2, tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / SIZE + eps), 1.0)
        x1, x2 = x1 * inverse, x2 * inverse

    if gradient is None:
        if norms is not None:
            x1, x2 = x1 * w1, x2 * w2
        tl.store(own, x1 * cos - x2 * sin, inside)
        tl.store(own + SIZE // 2, x2 * cos + x1 * sin, inside)
    else:
        g1, g2 = d1 * cos + d2 * sin, d2 * cos - d1 * sin
        if norms is not None:
            g1, g2 = g1 * w1, g2 * w2
            along = tl.where(part < 2, tl.sum(g1 * x1 + g2 * x2, 1, keep_dims=True) / SIZE, 0.0)
            g1, g2 = (g1 - x1 * along) * inverse, (g2 - x2 * along) * inverse
        tl.store(gradient + row * gradient_stride + in_joined, g1, inside)
        tl.store(gradient + row * gradient_stride + in_joined + SIZE // 2, g2, inside)
