"""The MLP's gated activation (SwiGLU or GeGLU), on the fused output [g, u] of the gate and up projections.

y = g * s * u          s = sigmoid(z)          z = g for SiLU, and 2 sqrt(2 / pi) (g + 0.044715 g^3) for tanh GELU
du = dy * g * s        dg = dy * u * s * (1 + g * (1 - s) * dz/dg)
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.fp8_rows import MAX_FUSED_WIDTH, attach_fp8, row_constants, store_fp8, store_scale, triton_writes_fp8
from strop.kernels.jit import Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, launch, next_power_of_2, use_triton
from strop.kernels.padded import padded_empty
from strop.kernels.pdl import wait_for_inputs

_BLOCK = 1024


def gate(fused: Tensor, gelu: bool = False, fp8: bool = False) -> Tensor:
    """With `fp8`, the output and the input's gradient also get FP8 copies (see fp8_rows.py)."""
    if use_triton():
        fp8 = fp8 and triton_writes_fp8() and fused.shape[1] <= 2 * MAX_FUSED_WIDTH
        return _Gate.apply(fused.contiguous(), gelu, fp8)
    g, u = fused.chunk(2, dim=1)
    return (torch.nn.functional.gelu(g, approximate="tanh") if gelu else torch.nn.functional.silu(g)) * u


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Tensor, gelu: bool, fp8: bool) -> Tensor:
        width = fused.shape[1] // 2
        y = padded_empty(fused, width)
        shape = row_constants(width, next_power_of_2(width)) if fp8 else {"WIDTH": width, "BLOCK": _BLOCK}
        ctx.grid, ctx.fp8 = (len(y) * cdiv(width, shape["BLOCK"]),), fp8
        ctx.constants = {"GELU": gelu} | shape
        launch(_gate_forward, ctx.grid, fused, y, *attach_fp8(y, fp8), y.stride(0), **ctx.constants)
        ctx.save_for_backward(fused)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (fused,) = ctx.saved_tensors
        dy, out = contiguous_rows(dy), padded_empty(fused, fused.shape[1])
        strides = dy.stride(0), out.stride(0)
        launch(_gate_backward, ctx.grid, fused, dy, out, *attach_fp8(out, ctx.fp8), *strides, **ctx.constants)
        return out, None, None


@kernel
def gate_sigmoid(g: Tile, GELU: tl.constexpr) -> Tile:
    return tl.sigmoid(g * (1.5957691216 + 0.0713548163 * g * g) if GELU else g)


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
    s = gate_sigmoid(g, GELU)
    dz_dg = 1.5957691216 + 0.2140644488 * g * g if GELU else 1.0
    dg, du = (dy * u * s * (1 + g * (1 - s) * dz_dg)).to(out.dtype.element_ty), (dy * g * s).to(out.dtype.element_ty)
    tl.store(out + row * out_stride + columns, dg, mask)
    tl.store(out + row * out_stride + WIDTH + columns, du, mask)
    if fp8_out is not None:
        dg, du = dg.to(tl.float32), du.to(tl.float32)
        inv_scale = store_scale(scales, row, tl.sum(tl.where(mask, dg * dg + du * du, 0.0)))
        tl.store(fp8_out + row * out_stride + columns, dg * inv_scale, mask)
        tl.store(fp8_out + row * out_stride + WIDTH + columns, du * inv_scale, mask)
