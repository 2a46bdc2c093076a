"""The convolution and the delta rule for generation: token by token, from a cached state (see paged.py).

The mathematics is that of convolution.py and delta.py. A sequence's page holds the convolution's latest inputs, with
that of position p in row p % taps, and each head's state in fp32. Neither is read at position 0, so no page is cleared.
"""

from __future__ import annotations

import torch
from torch import Tensor

from strop.kernels.convolution import activate
from strop.kernels.jit import Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, launch, next_power_of_2, use_triton
from strop.kernels.paged import Cache, PagedBatch
from strop.kernels.pdl import wait_for_inputs

_WHOLE_RUNS = 2**30
_ROWS, _COLUMNS = 16, 32  # the convolution's tokens at a time, and the state's columns to a program


def recur(
    qkv: Tensor, scalars: Tensor, taps: Tensor, rate: Tensor, step_bias: Tensor, batch: PagedBatch, cache: Cache
) -> Tensor:
    """[tokens, heads, head_dim], from the projections: `scalars` has each head's b, then each head's a."""
    inputs, states = cache.tensors
    heads, head_dim = states.shape[1:3]
    kv_heads = (qkv.shape[1] // head_dim - heads) // 2
    if not use_triton():
        return _recur_plain(qkv, scalars, taps, rate, step_bias, batch, cache, kv_heads)
    qkv, scalars, runs = contiguous_rows(qkv), contiguous_rows(scalars), batch.tiles(_WHOLE_RUNS)
    count, block_d = len(batch.lengths) or len(qkv), next_power_of_2(head_dim)
    convolved, out = qkv.new_empty(qkv.shape), qkv.new_empty(len(qkv), heads, head_dim)
    where = runs, batch.slots, batch.positions, cache.table, cache.table.stride(0)
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_DIM": head_dim, "BLOCK_D": block_d}
    launch(
        _convolve_runs, (count, heads + 2 * kv_heads), qkv, qkv.stride(0), taps, inputs, convolved, *where,
        TAPS=len(taps), ROWS=1 if runs is None else _ROWS, **sizes,
    )  # fmt: skip
    launch(
        _delta_runs, (count, heads, cdiv(head_dim, _COLUMNS)), convolved, scalars, scalars.stride(0), rate, step_bias,
        states, out, *where, COLUMNS=_COLUMNS, **sizes,
    )  # fmt: skip
    return out


def _recur_plain(
    qkv: Tensor, scalars: Tensor, taps: Tensor, rate: Tensor, step_bias: Tensor, batch: PagedBatch, cache: Cache,
    kv_heads: int,
) -> Tensor:  # fmt: skip
    """All the runs of one length go together."""
    inputs, states = cache.tensors
    heads, head_dim, device = *states.shape[1:3], qkv.device
    out, lengths = qkv.new_empty(len(qkv), heads, head_dim), torch.tensor(batch.lengths or [1] * len(qkv))
    for length in lengths.unique().tolist():
        tokens = ((lengths.cumsum(0)[lengths == length] - length)[:, None] + torch.arange(length)).to(device)
        pages, first = cache.table[batch.slots[tokens[:, :1]], 0], batch.positions[tokens[:, :1]]
        positions = first + torch.arange(1 - len(taps), length, device=device)
        before = positions[:, : len(taps) - 1]
        x = torch.cat([inputs[pages, before % len(taps)].where(before[..., None] >= 0, 0), qkv[tokens]], 1)
        inputs[pages, positions[:, -len(taps) :] % len(taps)] = x[:, -len(taps) :]
        c = torch.stack([x[:, index : index + length].float() * tap for index, tap in enumerate(taps)]).sum(0)
        y = activate(c.flatten(0, 1), head_dim, 2 * kv_heads).to(qkv.dtype).float().unflatten(0, tokens.shape)
        q, k, v = y[..., None, :].split([kv_heads, kv_heads, heads], 2)
        q, k = (x.repeat_interleave(heads // kv_heads, 2) for x in (q, k))
        b, a = scalars[tokens].float().chunk(2, 2)
        beta, decay = b.sigmoid(), torch.exp(-rate * torch.nn.functional.softplus(a + step_bias))
        state, outputs = states[pages[:, 0]].where(first[..., None, None] > 0, 0), []
        for t in range(length):
            state *= decay[:, t, :, None, None]
            state.addcmul_(k[:, t].mT, beta[:, t, :, None, None] * (v[:, t] - k[:, t] @ state))
            outputs.append((q[:, t] @ state)[:, :, 0])
        states[pages[:, 0]], out[tokens] = state, (torch.stack(outputs, 1) * head_dim**-0.5).to(out.dtype)
    return out


@kernel
def _run(runs: Pointer, slots: Pointer, positions: Pointer, table: Pointer, table_stride: Int) -> Tile:
    """This program's run: its first token, its length, its first position and its page."""
    first = tl.program_id(0) if runs is None else tl.load(runs + 2 * tl.program_id(0))
    count = 1 if runs is None else tl.load(runs + 2 * tl.program_id(0) + 1)
    page = tl.load(table + tl.load(slots + first) * table_stride)
    return first.to(tl.int64), count, tl.load(positions + first), page.to(tl.int64)


@kernel
def _convolve_runs(
    x: Rows, stride: Int, weight: Pointer, inputs: Pointer, out: Pointer, runs: Pointer, slots: Pointer,
    positions: Pointer, table: Pointer, table_stride: Int, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    width: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    first, count, position, page = _run(runs, slots, positions, table, table_stride)
    columns = tl.program_id(1) * HEAD_DIM + tl.arange(0, BLOCK_D)[None, :]
    in_head, kept = tl.arange(0, BLOCK_D)[None, :] < HEAD_DIM, inputs + page * (TAPS * width) + columns
    wait_for_inputs(PDL)
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        mask, c = in_head & (rows < count), tl.zeros([ROWS, BLOCK_D], tl.float32)
        for lag in tl.static_range(TAPS):
            new = tl.load(x + (first + rows - lag) * stride + columns, mask & (rows >= lag), 0.0)
            at = position + rows - lag
            old = tl.load(kept + (at + TAPS) % TAPS * width, mask & (rows < lag) & (at >= 0), 0.0)
            c += (new + old).to(tl.float32) * tl.load(weight + (TAPS - 1 - lag) * width + columns, in_head, 0.0)
        y = c * tl.sigmoid(c)
        y *= tl.where(tl.program_id(1) < 2 * KV_HEADS, tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + 1e-6), 1.0)
        tl.store(out + (first + rows) * width + columns, y, mask)
    tl.debug_barrier()  # every thread has read the old inputs
    for row in range(tl.maximum(count - TAPS, 0), count):
        tl.store(
            kept + (position + row) % TAPS * width, tl.load(x + (first + row) * stride + columns, in_head), in_head
        )


@kernel
def _delta_runs(
    qkv: Pointer, scalars: Rows, stride: Int, rates: Pointer, step_biases: Pointer, states: Pointer, out: Pointer,
    runs: Pointer, slots: Pointer, positions: Pointer, table: Pointer, table_stride: Int, HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    first, count, position, page = _run(runs, slots, positions, table, table_stride)
    head, rows = tl.program_id(1), tl.arange(0, BLOCK_D)[:, None]
    columns, kv_head = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :], head // (HEADS // KV_HEADS)
    kept = states + ((page * HEADS + head) * HEAD_DIM + rows) * HEAD_DIM + columns
    mask = (rows < HEAD_DIM) & (columns < HEAD_DIM)
    state = tl.where(position > 0, tl.load(kept, mask, 0.0), 0.0)
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    wait_for_inputs(PDL)
    for index in range(count):
        token = first + index
        own = qkv + token * ((HEADS + 2 * KV_HEADS) * HEAD_DIM)
        q = tl.load(own + kv_head * HEAD_DIM + rows, rows < HEAD_DIM, 0.0).to(tl.float32)
        k = tl.load(own + (KV_HEADS + kv_head) * HEAD_DIM + rows, rows < HEAD_DIM, 0.0).to(tl.float32)
        v = tl.load(own + (2 * KV_HEADS + head) * HEAD_DIM + columns, columns < HEAD_DIM, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(scalars + token * stride + head).to(tl.float32))
        a = tl.load(scalars + token * stride + HEADS + head).to(tl.float32) + step_bias
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        state += k * (beta * (v - tl.sum(k * state, 0, keep_dims=True)))
        o = tl.sum(q * state, 0, keep_dims=True) * HEAD_DIM**-0.5
        tl.store(out + (token * HEADS + head) * HEAD_DIM + columns, o, columns < HEAD_DIM)
    tl.store(kept, state, mask)
