"""The MLP's gated activation (SwiGLU or GeGLU), on the fused output [g, u] of the gate and up projections.

y = g * s * u          s = sigmoid(z)          z = g for SiLU, and 2 sqrt(2 / pi) (g + 0.044715 g^3) for tanh GELU
du = dy * g * s        dg = dy * u * s * (1 + g * (1 - s) * dz/dg)

The backward pass has all that y is made of. So an adapted linear layer that reads y does not save it, and defers to
this pass what it needs y for: its dA, and with dropout its adapter's term of dy (see linear.py).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.adapter import Adapter
from strop.kernels.dropout import keep_mask, read_rng
from strop.kernels.fp8_rows import MAX_FUSED_WIDTH, attach_fp8, row_constants, store_fp8, store_scale, triton_writes_fp8
from strop.kernels.jit import Float, Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, dot_block, has_dot, launch, next_power_of_2, use_triton
from strop.kernels.padded import padded_empty
from strop.kernels.pdl import wait_for_inputs

_BLOCK = 1024
MAX_DEFERRED_RANK = 64  # above which the joined kernel is slower than the two
Deferred = list[tuple[Adapter, Tensor]]  # where the next layer's backward pass leaves its adapter and du


def gate(fused: Tensor, gelu: bool = False, fp8: bool = False) -> Tensor:
    """With `fp8`, the output and the input's gradient also get FP8 copies (see fp8_rows.py)."""
    if use_triton():
        fp8 = fp8 and triton_writes_fp8() and fused.shape[1] <= 2 * MAX_FUSED_WIDTH
        y = _Gate.apply(fused.contiguous(), gelu, fp8, deferred := Deferred())
        if y.requires_grad and not fp8 and has_dot():
            y.__dict__["deferred"] = deferred
        return y
    g, u = fused.chunk(2, dim=1)
    return (torch.nn.functional.gelu(g, approximate="tanh") if gelu else torch.nn.functional.silu(g)) * u


def take_deferred(y: Tensor, adapter: Adapter) -> Deferred | None:
    """If y is the output of a gate whose backward pass can finish this adapter's."""
    return y.__dict__.pop("deferred", None) if len(adapter.a) <= MAX_DEFERRED_RANK else None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Tensor, gelu: bool, fp8: bool, deferred: Deferred) -> Tensor:
        width = fused.shape[1] // 2
        y = padded_empty(fused, width)
        shape = row_constants(width, next_power_of_2(width)) if fp8 else {"WIDTH": width, "BLOCK": _BLOCK}
        ctx.grid, ctx.fp8, ctx.deferred = (len(y) * cdiv(width, shape["BLOCK"]),), fp8, deferred
        ctx.constants = {"GELU": gelu} | shape
        launch(_gate_forward, ctx.grid, fused, y, *attach_fp8(y, fp8), y.stride(0), **ctx.constants)
        ctx.save_for_backward(fused)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (fused,) = ctx.saved_tensors
        dy, out = contiguous_rows(dy), padded_empty(fused, fused.shape[1])
        strides = dy.stride(0), out.stride(0)
        if ctx.deferred:
            adapter, du = ctx.deferred.pop()
            _backward_with_adapter(fused, dy, out, adapter, du, ctx.constants["GELU"])
        else:
            launch(_gate_backward, ctx.grid, fused, dy, out, *attach_fp8(out, ctx.fp8), *strides, **ctx.constants)
        return out, None, None, None


def _backward_with_adapter(fused: Tensor, dy: Tensor, out: Tensor, adapter: Any, du: Tensor, gelu: bool) -> None:
    (tokens, width), rank, dropout = dy.shape, len(adapter.a), adapter.dropout
    launch(
        _gate_backward_with_adapter, (cdiv(width, 128), cdiv(tokens, 256)), fused, dy, out, du, adapter.a,
        adapter.a.grad, *(dropout.arguments if dropout else (None, 0.0)), tokens, dy.stride(0), out.stride(0),
        du.stride(0), GELU=gelu, WIDTH=width, RANK=rank, BLOCK_R=dot_block(rank) if dropout else MAX_DEFERRED_RANK,
        COLUMNS=128, SPAN=256, STEP=16,
    )  # fmt: skip


@kernel
def gate_sigmoid(g: Tile, GELU: tl.constexpr) -> Tile:
    return tl.sigmoid(g * (1.5957691216 + 0.0713548163 * g * g) if GELU else g)


@kernel
def _gradients(g: Tile, u: Tile, s: Tile, dy: Tile, DTYPE: tl.constexpr, GELU: tl.constexpr) -> Tile:
    dz_dg = 1.5957691216 + 0.2140644488 * g * g if GELU else 1.0
    return (dy * u * s * (1 + g * (1 - s) * dz_dg)).to(DTYPE), (dy * g * s).to(DTYPE)


@kernel
def _gate_forward(
    fused: Pointer, y: Rows, fp8_out: Pointer, scales: Pointer, y_stride: Int,
    GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    wait_for_inputs(PDL)
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    g = tl.load(fused + row * 2 * WIDTH + columns, mask).to(tl.float32)
    u = tl.load(fused + row * 2 * WIDTH + WIDTH + columns, mask).to(tl.float32)
    result = (g * gate_sigmoid(g, GELU) * u).to(y.dtype.element_ty)
    tl.store(y + row * y_stride + columns, result, mask)
    if fp8_out is not None:
        store_fp8(result, fp8_out, scales, row, y_stride, columns, mask)


@kernel
def _gate_backward(
    fused: Pointer, dy_in: Rows, out: Rows, fp8_out: Pointer, scales: Pointer, dy_stride: Int, out_stride: Int,
    GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK)).to(tl.int64)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    g = tl.load(fused + row * 2 * WIDTH + columns, mask).to(tl.float32)
    u = tl.load(fused + row * 2 * WIDTH + WIDTH + columns, mask).to(tl.float32)
    dy = tl.load(dy_in + row * dy_stride + columns, mask).to(tl.float32)
    dg, du = _gradients(g, u, gate_sigmoid(g, GELU), dy, out.dtype.element_ty, GELU)
    tl.store(out + row * out_stride + columns, dg, mask)
    tl.store(out + row * out_stride + WIDTH + columns, du, mask)
    if fp8_out is not None:
        dg, du = dg.to(tl.float32), du.to(tl.float32)
        inv_scale = store_scale(scales, row, tl.sum(tl.where(mask, dg * dg + du * du, 0.0)))
        tl.store(fp8_out + row * out_stride + columns, dg * inv_scale, mask)
        tl.store(fp8_out + row * out_stride + WIDTH + columns, du * inv_scale, mask)


@kernel
def _gate_backward_with_adapter(
    fused: Pointer, dy_in: Rows, out: Rows, thin_in: Rows, a: Pointer, a_gradient: Pointer, rng: Pointer, site: Float,
    tokens: Int, dy_stride: Int, out_stride: Int, thin_stride: Int, GELU: tl.constexpr, WIDTH: tl.constexpr,
    RANK: tl.constexpr, BLOCK_R: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes SPAN tokens. `thin_in` is the adapter's du.

    Triton works the gate out again for each layout that needs it, so the matmuls are turned to need the fewest. Without
    dropout, y is the right operand, which is read from shared memory. With it, both have the columns as their rows.
    """
    columns, ranks = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, BLOCK_R)
    in_a, first = (ranks[:, None] < RANK) & (columns < WIDTH), tl.program_id(1) * SPAN
    if rng is None:
        acc = tl.zeros([BLOCK_R, COLUMNS], tl.float32)
    else:
        acc = tl.zeros([COLUMNS, BLOCK_R], tl.float32)
        seed, threshold, scale = read_rng(rng, site)
        a_tile = (tl.load(a + ranks[:, None] * WIDTH + columns, in_a, 0.0) * scale).to(out.dtype.element_ty)
    for start in tl.range(first, tl.minimum(first + SPAN, tokens), STEP, num_stages=3):
        rows, base = tl.arange(0, STEP)[:, None], tl.cast(start, tl.int64)
        mask = (start + rows < tokens) & (columns < WIDTH)
        pointers = fused + base * (2 * WIDTH) + (rows * (2 * WIDTH) + columns)
        g, u = tl.load(pointers, mask, 0.0).to(tl.float32), tl.load(pointers + WIDTH, mask, 0.0).to(tl.float32)
        dy = tl.load(dy_in + base * dy_stride + (rows * dy_stride + columns), mask, 0.0).to(tl.float32)
        pointers = thin_in + base * thin_stride + (rows * thin_stride + ranks[None, :])
        thin = tl.load(pointers, (start + rows < tokens) & (ranks[None, :] < RANK), 0.0)
        s = gate_sigmoid(g, GELU)
        y = (g * s * u).to(thin.dtype)
        if rng is None:
            acc = tl.dot(tl.trans(thin), y, acc)
        else:
            keep = keep_mask(start + rows, columns, seed, threshold)
            dy += tl.where(keep, tl.trans(tl.dot(tl.trans(a_tile), tl.trans(thin))), 0.0)
            acc = tl.dot(tl.trans(tl.where(keep, y, 0.0)), thin, acc)
        dg, du = _gradients(g, u, s, dy, thin.dtype, GELU)
        pointers = out + base * out_stride + (rows * out_stride + columns)
        tl.store(pointers, dg, mask)
        tl.store(pointers + WIDTH, du, mask)
    if rng is not None:
        acc = tl.trans(acc) * scale
    tl.atomic_add(a_gradient + ranks[:, None] * WIDTH + columns, acc, in_a, "relaxed")
