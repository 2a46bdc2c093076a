"""Split the fused projection into queries, keys and values, with an optional RMSNorm of each head and then RoPE.

    [y1, y2] = [n1 * cos - n2 * sin, n2 * cos + n1 * sin]          n1, n2: the halves of a head's rotary dimensions

The backward pass rotates the other way, then goes through the norm as in norm.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from strop.kernels.jit import Float, Int, Pointer, Rows, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, launch, next_power_of_2, use_triton
from strop.kernels.norm import norm_plain
from strop.kernels.padded import padded_empty
from strop.kernels.trainable import partial_sums, summed

_TILES_IF_TRAINED = 8  # per program, when it also accumulates the gradient of a norm's weight


@dataclass(frozen=True)
class Heads:
    """One kind of head, such as the queries. Together they cover the fused projection; the last may repeat one."""

    first: int  # the index of its first head in the fused projection
    count: int
    norm: Tensor | None = None
    rotary: bool = False
    step: int = 1  # 2 where it alternates with another kind


def split_heads(fused: Tensor, kinds: tuple[Heads, ...], head_dim: int, rotation: Tensor, eps: float) -> list[Tensor]:
    """[tokens, count, head_dim] for each kind. `rotation` is fp32 [tokens, rotary_dim]: cosines, then sines."""
    if use_triton():
        norms = (kind.norm for kind in kinds)
        return list(_SplitHeads.apply(contiguous_rows(fused), kinds, head_dim, rotation, eps, *norms))
    cos, sin = rotation.to(fused.dtype)[:, None].chunk(2, dim=2)
    results = []
    for kind in kinds:
        x = fused.unflatten(1, (-1, head_dim))[:, kind.first :: kind.step][:, : kind.count]
        if kind.norm is not None:
            x = norm_plain(x, kind.norm, eps)
        if kind.rotary:
            x1, x2, rest = x.tensor_split([cos.shape[2], rotation.shape[1]], dim=2)
            x = torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, rest], dim=2)
        results.append(x)
    return results


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fused: Tensor, kinds: tuple[Heads, ...], dim: int, rotation: Tensor, eps: float, *_: Tensor | None
    ) -> tuple[Tensor, ...]:
        saves = any(kind.norm is not None for kind in kinds)  # only a norm needs its input again
        results, made = [], []
        for kind in kinds:
            if saves and kind.norm is None and not kind.rotary and kind.step == 1:
                results.append(fused.unflatten(1, (-1, dim))[:, kind.first : kind.first + kind.count].data)
            else:
                results.append(fused.new_empty(len(fused), kind.count, dim))
                made.append((kind, results[-1], False))
        _launch(fused, None, made, rotation, eps)
        ctx.save_for_backward(fused if saves else None, rotation)
        ctx.kinds, ctx.width, ctx.eps = kinds, fused.shape[1], eps
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (fused, rotation), out = ctx.saved_tensors, padded_empty(gradients[0], ctx.width)
        parts = list(zip(ctx.kinds, (x.contiguous() for x in gradients), ctx.needs_input_grad[5:], strict=True))
        apart = len({kind.first for kind in ctx.kinds})
        d_norms = _launch(fused, out, parts[:apart], rotation, ctx.eps)
        if parts[apart:]:
            d_norms += _launch(fused, out, parts[apart:], rotation, ctx.eps, add=True)
        return out, None, None, None, None, *d_norms


def _launch(
    fused: Tensor | None, gradient: Tensor | None, parts: Sequence[tuple[Heads, Tensor, bool]], rotation: Tensor,
    eps: float, add: bool = False,
) -> list[Tensor | None]:  # fmt: skip
    """Each part is a kind, its heads, and whether to return its norm's gradient. With `add`, it adds to `gradient`."""
    (kinds, heads, trained), (tokens, _, head_dim) = zip(*parts, strict=True), parts[0][1].shape
    half, tiles = next_power_of_2(head_dim // 2), _TILES_IF_TRAINED if any(trained) else 1
    rows, total = max(1024 // half, 1), sum(kind.count for kind in kinds)
    blocks = cdiv(tokens, rows * tiles)
    partials = tuple(partial_sums(x, blocks * kind.count, head_dim, wanted) for kind, x, wanted in parts)
    launch(
        _split_heads, (blocks * total,), fused, gradient, heads, tuple(kind.norm for kind in kinds), partials, rotation,
        tokens, *(0 if x is None else x.stride(0) for x in (fused, gradient)), eps,
        KINDS=tuple(x for kind in kinds for x in (kind.first, kind.count, kind.step, kind.rotary)), TOTAL=total,
        HEAD_DIM=head_dim, PAIRS=rotation.shape[1] // 2, ADD=add, TILES=tiles, ROWS=rows, HALF=half,
    )  # fmt: skip
    return list(map(summed, partials))


@kernel
def _split_heads(
    fused: Rows, gradient: Rows, heads: Pointer, norms: Pointer, d_norms: Pointer, rotation: Pointer, tokens: Int,
    fused_stride: Int, gradient_stride: Int, eps: Float, KINDS: tl.constexpr, TOTAL: tl.constexpr,
    HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, ADD: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:  # fmt: skip
    """A block of tokens has as many programs as heads. `heads`, `norms` and `d_norms` have an entry for each kind."""
    block, slot = tl.program_id(0) // TOTAL, tl.program_id(0) % TOTAL
    for i in tl.static_range(len(heads)):
        if (slot >= 0) & (slot < KINDS[4 * i + 1]):
            _split_kind(
                block * KINDS[4 * i + 1] + slot, fused, gradient, heads[i], norms[i], d_norms[i], rotation, tokens,
                fused_stride, gradient_stride, eps, KINDS[4 * i], KINDS[4 * i + 1], KINDS[4 * i + 2], KINDS[4 * i + 3],
                HEAD_DIM, PAIRS, ADD, TILES, ROWS, HALF,
            )  # fmt: skip
        slot -= KINDS[4 * i + 1]


@kernel
def _split_kind(
    program: Int, fused: Rows, gradient: Rows, heads: Pointer, norm: Pointer, d_norm: Pointer, rotation: Pointer,
    tokens: Int, fused_stride: Int, gradient_stride: Int, eps: Float, FIRST: tl.constexpr, COUNT: tl.constexpr,
    STEP: tl.constexpr, ROTARY: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr, ADD: tl.constexpr,
    TILES: tl.constexpr, ROWS: tl.constexpr, HALF: tl.constexpr,
) -> None:  # fmt: skip
    """Forward, from `fused` to `heads`. Backward (`gradient` is given), from the gradient in `heads` to `gradient`."""
    # A head as pairs of dimensions: the rotary ones, then the rest, which get cos = 1 and sin = 0.
    pair = tl.arange(0, HALF)[None, :]
    i1 = tl.where(pair < PAIRS, pair, pair + PAIRS)
    i2 = tl.where(pair < PAIRS, pair + PAIRS, pair + HEAD_DIM // 2)
    dw1, dw2 = tl.zeros([ROWS, HALF], tl.float32), tl.zeros([ROWS, HALF], tl.float32)
    for tile in range(TILES):
        index = (program * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        row, head = (index // COUNT).to(tl.int64), heads + index.to(tl.int64) * HEAD_DIM
        column, mask = (FIRST + index % COUNT * STEP) * HEAD_DIM, (row < tokens) & (pair < HEAD_DIM // 2)

        if gradient is None or norm is not None:
            x1 = tl.load(fused + row * fused_stride + column + i1, mask, 0.0).to(tl.float32)
            x2 = tl.load(fused + row * fused_stride + column + i2, mask, 0.0).to(tl.float32)
        if gradient is not None:
            g1, g2 = tl.load(head + i1, mask, 0.0).to(tl.float32), tl.load(head + i2, mask, 0.0).to(tl.float32)
        if ROTARY:
            cos = tl.load(rotation + row * (2 * PAIRS) + pair, mask & (pair < PAIRS), 1.0)
            sin = tl.load(rotation + row * (2 * PAIRS) + PAIRS + pair, mask & (pair < PAIRS), 0.0)
        if norm is not None:
            w1 = tl.load(norm + index * 0 + i1, mask, 0.0).to(tl.float32)
            w2 = tl.load(norm + index * 0 + i2, mask, 0.0).to(tl.float32)
            rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1, keep_dims=True) / HEAD_DIM + eps)
            x1, x2 = x1 * rstd, x2 * rstd

        if gradient is None:
            if norm is not None:
                x1, x2 = x1 * w1, x2 * w2
            if ROTARY:
                x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin
            tl.store(head + i1, x1, mask)
            tl.store(head + i2, x2, mask)
        else:
            if ROTARY:
                g1, g2 = g1 * cos + g2 * sin, g2 * cos - g1 * sin
            if d_norm is not None:
                dw1, dw2 = dw1 + g1 * x1, dw2 + g2 * x2
            if norm is not None:
                g1, g2 = g1 * w1, g2 * w2
                dot = tl.sum(g1 * x1 + g2 * x2, 1, keep_dims=True) / HEAD_DIM
                g1, g2 = (g1 - x1 * dot) * rstd, (g2 - x2 * dot) * rstd
            out = gradient + row * gradient_stride + column
            if ADD:
                g1, g2 = g1 + tl.load(out + i1, mask), g2 + tl.load(out + i2, mask)
            tl.store(out + i1, g1, mask)
            tl.store(out + i2, g2, mask)
    if d_norm is not None:
        partial = d_norm + program.to(tl.int64) * HEAD_DIM
        tl.store(partial + i1, tl.sum(dw1, 0, keep_dims=True), pair < HEAD_DIM // 2)
        tl.store(partial + i2, tl.sum(dw2, 0, keep_dims=True), pair < HEAD_DIM // 2)
