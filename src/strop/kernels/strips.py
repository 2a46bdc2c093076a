"""Attention for heads too wide for flash.py, whose tiles would not fit a block's registers.

At a head size of 512, a score costs so much arithmetic that writing it down is cheap. So the queries are taken in
strips, each against only the keys that it can see, with cuBLAS for the products and one kernel for the masked softmax.
A strip holds a bounded number of scores, so memory is linear in the length. The derivatives are those of flash.py.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from strop.kernels.launch import Float, Int, Pointer, kernel, launch, tl
from strop.kernels.learned import add_product

MOST_SCORES = 2**25
_TALLEST, _ALIGNED, _BLOCK = 512, 64, 1024


def strip_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, lengths: tuple[int, ...], window: int, scale: float
) -> Tensor:
    tokens, keys = len(q), k.shape[1]
    # As [key heads, tokens * group, size], the queries of a strip are one matrix for each key head.
    q = q.unflatten(1, (keys, -1)).transpose(0, 1).flatten(1, 2)
    out = _Strips.apply(q, k.transpose(0, 1), v.transpose(0, 1), starts, lengths, window, scale)
    return out.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1)


class _Strips(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, lengths: tuple[int, ...], window: int, scale: float
    ) -> Tensor:
        k, v = _padded(k), _padded(v)
        out, group = torch.empty_like(q), q.shape[1] // len(starts)
        ctx.strips, ctx.arguments = list(_strips(lengths, window, group, len(q))), (starts, window, scale, group)
        for rows, seen in ctx.strips:
            p, _ = _weights(_fp32_product(q[:, rows], k[:, seen].mT), None, q.dtype, rows, seen, *ctx.arguments)
            torch.bmm(p, v[:, seen], out=out[:, rows])
        ctx.save_for_backward(q, k, v)
        return out

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), *(torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        for rows, seen in ctx.strips:
            s, dp = _fp32_product(q[:, rows], k[:, seen].mT), do[:, rows] @ v[:, seen].mT
            p, ds = _weights(s, dp, q.dtype, rows, seen, *ctx.arguments)
            torch.bmm(ds, k[:, seen], out=dq[:, rows])
            add_product(dk[:, seen], ds.mT, q[:, rows])
            add_product(dv[:, seen], p.mT, do[:, rows])
        tokens = len(ctx.arguments[0])
        return dq, dk[:, :tokens].to(q.dtype), dv[:, :tokens].to(q.dtype), None, None, None, None


def _padded(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % _ALIGNED))


def _strips(lengths: tuple[int, ...], window: int, group: int, key_heads: int) -> Iterator[tuple[slice, slice]]:
    """Each strip's rows of queries, and its keys: a multiple of 64, without which cuBLAS is slow."""
    firsts, start = [0, *accumulate(lengths)], 0
    while start < firsts[-1]:
        low = max(firsts[bisect_right(firsts, start) - 1], start - window + 1) // _ALIGNED * _ALIGNED
        fitting = MOST_SCORES // (group * key_heads * (start - low + _TALLEST))
        stop = min(start + min(max(fitting // 16 * 16, 16), _TALLEST), firsts[-1])
        yield slice(start * group, stop * group), slice(low, stop + -stop % _ALIGNED)
        start = stop


def _fp32_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


def _weights(
    s: Tensor, dp: Tensor | None, dtype: torch.dtype, rows: slice, seen: slice,
    starts: Tensor, window: int, scale: float, group: int,
) -> tuple[Tensor, Any]:  # fmt: skip
    """p; and given dp, ds in its place."""
    p = torch.empty_like(s, dtype=dtype)
    heads, height, width = s.shape
    place = rows.start // group, seen.start
    launch(_softmax, (height, heads), s, p, dp, starts, *place, width, window, scale, GROUP=group, BLOCK=_BLOCK)
    return p, dp


@kernel
def _softmax(
    s: Pointer, p_out: Pointer, dp: Pointer, starts: Pointer, tokens: Int, low: Int, width: Int, window: Int,
    scale: Float, GROUP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One query's row. `tokens` come before the strip, and `low` keys before its first."""
    row = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * width
    query = tokens + tl.program_id(0) // GROUP
    first, last = tl.maximum(tl.load(starts + query), query - window + 1) - low, query - low
    top, total, pulled = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(first // BLOCK * BLOCK, last + 1, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        x = tl.where((keys >= first) & (keys <= last), tl.load(s + row + keys, keys < width) * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(x))
        e, shrink = tl.exp(x - higher), tl.exp(top - higher)
        total = total * shrink + tl.sum(e)
        if dp is not None:
            pulled = pulled * shrink + tl.sum(e * tl.load(dp + row + keys, keys < width, 0.0))
        top = higher
    for start in range(0, width, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        x = tl.load(s + row + keys, keys < width) * scale
        p = tl.where((keys >= first) & (keys <= last), tl.exp(x - top) / total, 0.0)
        tl.store(p_out + row + keys, p, keys < width)
        if dp is not None:
            ds = p * (tl.load(dp + row + keys, keys < width) - pulled / total) * scale
            tl.store(dp + row + keys, ds, keys < width)
