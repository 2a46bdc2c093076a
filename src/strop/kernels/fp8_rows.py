"""Activations and gradients in FP8 (e4m3), with a scale for each token, so that packing does not change the rounding.

    values = fp8(x / scale)          scale = 2^floor(log2 |x|) / 64          |x| is the row's L2 norm

Scaling by the norm rather than the absmax loses nothing, since FP8 is floating point, and leaves headroom for LoRA's
x A^T in the row's padding (see padded.py): only a row of A with a norm above 3.5 can make that saturate. A power of two
adds no rounding of its own.

A kernel that holds a whole row in registers also writes it in FP8, attached to its 16-bit output for the linear layer.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from strop.kernels.jit import Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, has_fp8, launch, next_power_of_2, use_triton
from strop.kernels.padded import PADDING

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
MAX_FUSED_WIDTH = 16384  # of a row that gate.py quantises in registers
_EXPONENT_BITS, _MIN_NORM = 0x7F800000, 1e-18
_fp8_inputs = ContextVar("fp8_inputs", default=True)


@dataclass(frozen=True)
class Fp8Rows:
    values: Tensor  # FP8 [rows, width], and for activations PADDING more
    scales: Tensor  # fp32 [rows, 1]


def fp8_inputs_enabled() -> bool:
    return _fp8_inputs.get()


@contextmanager
def no_fp8_inputs() -> Iterator[None]:
    """Inside, activations stay in 16 bits and only the weights are FP8, as in chat and export."""
    token = _fp8_inputs.set(False)
    try:
        yield
    finally:
        _fp8_inputs.reset(token)


def triton_writes_fp8() -> bool:
    """Whether Triton kernels can write FP8 here. On older GPUs, PyTorch converts."""
    return use_triton() and has_fp8()


def attach_fp8(x: Tensor, wanted: bool) -> tuple[Tensor | None, Tensor | None]:
    """If `wanted`, attach empty FP8 values and scales to `x`, and return them for the kernel that fills `x`."""
    if not (wanted and triton_writes_fp8()):
        return None, None
    result = x.__dict__["fp8"] = _empty(x)
    return result.values, result.scales


def pop_fp8(x: Tensor) -> Fp8Rows | None:
    """Remove and return x's FP8 copy, so that saving x for the backward pass does not keep the copy too."""
    return x.__dict__.pop("fp8", None)


def to_fp8(x: Tensor, padding: int = PADDING) -> Fp8Rows:
    if result := pop_fp8(x):
        return result
    result, width = _empty(x, padding), x.shape[1]
    if triton_writes_fp8():
        x, block = contiguous_rows(x), min(next_power_of_2(width), 2 * MAX_FUSED_WIDTH)
        constants = row_constants(width, block)
        launch(_to_fp8, (len(x),), x, result.values, result.scales, x.stride(0), PADDING=padding, **constants)
        return result
    norm = x.float().norm(dim=1, keepdim=True).clamp(min=_MIN_NORM)
    torch.div((norm.view(torch.int32) & _EXPONENT_BITS).view(torch.float32), 64, out=result.scales)
    result.values[:, :width] = x / result.scales
    return result


def write_padding(x: Fp8Rows, u: Tensor) -> None:
    """Fill x's padding with u, quantised with x's row scales, and then zeros."""
    pad = x.values[:, -PADDING:]
    if triton_writes_fp8():
        grid, strides = (cdiv(len(u), 32),), (u.stride(0), pad.stride(0))
        launch(_write_padding, grid, u, pad, x.scales, len(u), u.shape[1], *strides, PADDING=PADDING, ROWS=32)
    else:
        pad.copy_(torch.nn.functional.pad((u / x.scales).clamp(-FP8_MAX, FP8_MAX), (0, PADDING - u.shape[1])))


def row_constants(width: int, block: int) -> dict[str, int]:
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 32)}


def _empty(x: Tensor, padding: int = PADDING) -> Fp8Rows:
    return Fp8Rows(x.new_empty(len(x), x.shape[1] + padding, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32))


@kernel
def store_scale(scales: Pointer, row: Int, squares: Tile) -> Tile:
    """Store a row's scale, given its sum of squares. Returns 1 / scale."""
    norm = tl.maximum(tl.sqrt(squares), 1e-18, tl.PropagateNan.ALL)
    scale = (norm.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * (1 / 64)
    tl.store(scales + row, scale)
    return 1 / scale


@kernel
def store_fp8(x: Tile, out: Pointer, scales: Pointer, row: Int, stride: Int, columns: Tile, mask: Tile) -> None:
    """`x` is the whole row, already rounded to the dtype of the kernel's 16-bit output."""
    x = tl.where(mask, x.to(tl.float32), 0.0)
    tl.store(out + row * stride + columns, x * store_scale(scales, row, tl.sum(x * x)), mask)


@kernel
def _to_fp8(
    x: Rows, out: Pointer, scales: Pointer, stride: Int, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PADDING: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x += row * stride
    if WIDTH <= BLOCK:
        store_fp8(tl.load(x + columns, columns < WIDTH), out, scales, row, WIDTH + PADDING, columns, columns < WIDTH)
    else:
        squares = tl.zeros([], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            part = tl.load(x + start + columns, start + columns < WIDTH, 0.0).to(tl.float32)
            squares += tl.sum(part * part)
        inv_scale = store_scale(scales, row, squares)
        for start in range(0, WIDTH, BLOCK):
            part = tl.load(x + start + columns, start + columns < WIDTH).to(tl.float32)
            tl.store(out + row * (WIDTH + PADDING) + start + columns, part * inv_scale, start + columns < WIDTH)


@kernel
def _write_padding(
    u: Rows, pad: Rows, scales: Pointer, tokens: Int, ranks: Int, u_stride: Int, pad_stride: Int,
    PADDING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDING)[None, :]
    values = tl.load(u + rows * u_stride + columns, (rows < tokens) & (columns < ranks), 0.0).to(tl.float32)
    # The conversion saturates.
    tl.store(pad + rows * pad_stride + columns, values / tl.load(scales + rows, rows < tokens, 1.0), rows < tokens)
