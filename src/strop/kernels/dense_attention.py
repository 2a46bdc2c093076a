"""Attention to a prefix that every query sees whole. It needs no mask, so cuDNN is faster at it than flash.py.

flash.py goes on from the output and logsumexp of these keys. Given the final ones, the derivatives of each set of keys
are independent. cuDNN builds a plan for each shape, so it gets the queries ROWS at a time, and leaves any remainder.
"""

import math
from typing import Any

import torch
from torch import Tensor

ROWS, MIN_KEYS = 2048, 1024


def dense_rows(queries: int, keys: int, past: int) -> range:
    """The first row of each chunk, among the queries that come after a prefix of `past` keys."""
    count = min(queries, keys - past) if past >= MIN_KEYS else 0
    return range(queries - count // ROWS * ROWS, queries, ROWS)


def dense_forward(q: Tensor, k: Tensor, v: Tensor, rows: range, scale: float, out: Tensor, lse: Tensor) -> Any:
    """Fill those rows of `out`, and of `lse` in base 2. Returns what `dense_backward` needs."""
    state = None
    for start in rows:
        own = slice(start, start + ROWS)
        result, logsumexp, *others = _forward(_batched(q[own]), _batched(k), _batched(v), scale)
        out[own] = result[0].transpose(0, 1).flatten(1)
        torch.div(logsumexp.reshape(-1, ROWS), math.log(2), out=lse[:, own])
        state = logsumexp.shape, others
    return state


def dense_backward(
    inputs: tuple[Tensor, ...], gradients: tuple[Tensor, ...], rows: range, scale: float, state: Any
) -> None:
    """Add to dq, dk and dv, from do, q, k, v and the final out and lse."""
    (do, q, k, v, out, lse), (dq, dk, dv) = inputs, gradients
    for start in rows:
        own = slice(start, start + ROWS)
        own_do, own_out = (_batched(x[own].contiguous().view(-1, *q.shape[1:])) for x in (do, out))
        logsumexp = (lse[:, own] * math.log(2)).contiguous().view(state[0])
        parts = _backward(own_do, _batched(q[own]), _batched(k), _batched(v), own_out, logsumexp, state[1], scale)
        for total, part in zip((dq[own], dk, dv), parts, strict=True):
            total += part[0].transpose(0, 1)


def _batched(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, scale=scale)


def _backward(do: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, others: Any, scale: float) -> Any:
    *sizes, seed, offset, _ = others
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        do, q, k, v, out, lse, seed, offset, None, *sizes, 0.0, False, scale=scale
    )
