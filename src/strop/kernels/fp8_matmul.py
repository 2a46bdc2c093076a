"""Matmuls of FP8 operands that each have a scale for each row (see fp8_rows.py), and a 16-bit matrix as an operand.

FP8 tensor cores need the reduction dimension contiguous, so a backward matmul reads a transposed copy of its weight.
It sums over the weight's rows, so that copy has one scale for all: the largest of theirs.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from strop.kernels.fp8_rows import FP8, Fp8Rows, triton_writes_fp8
from strop.kernels.jit import Int, Pointer, Rows, kernel, tl
from strop.kernels.launch import cdiv, launch

_TILE = 128


def matmul(
    x: Fp8Rows, w: Fp8Rows, dtype: torch.dtype, bias: Tensor | None = None, out: Tensor | None = None,
    fast: bool = True,
) -> Tensor:  # fmt: skip
    """x w^T, over as many of x's columns as w has. A `fast` sum keeps about 14 bits, which a long one cannot afford."""
    values, matrix, scales = x.values[:, : w.values.shape[1]], w.values, w.scales.view(1, -1)
    if has_fp8_matmul(matrix.device, dtype) and matrix.shape[0] % 16 == 0 and matrix.shape[1] % 16 == 0:
        if not _scaled_mm_reads_strides(matrix.device):
            values, matrix = values.contiguous(), matrix.contiguous()
        return torch._scaled_mm(values, matrix.T, x.scales, scales, bias, None, dtype, fast, out=out)
    # Emulated. FP8 values are exact in any dtype, but their sums can overflow fp16, so the weight is scaled first.
    wide = dtype if fast else torch.float32
    y = (values.to(wide) @ matrix.to(wide).mul_(w.scales).T).mul_(x.scales)
    y = y if bias is None else y.add_(bias)
    return y.to(dtype) if out is None else out.copy_(y)


def transposed(weight: Tensor, row_scales: Tensor) -> Fp8Rows:
    """Of a 16-bit matrix, given the scales that `to_fp8` gave its rows."""
    scales = row_scales.max().repeat(weight.shape[1], 1)
    return Fp8Rows(transpose(weight, weight.new_empty(weight.T.shape, dtype=FP8), scales), scales)


def transpose(source: Tensor, target: Tensor, scales: Tensor | None = None) -> Tensor:
    """Into the first columns of `target`. A source that is not FP8 already is divided by the first of `scales`."""
    height, width = source.shape
    if not triton_writes_fp8():
        target[:, :height] = source.T if scales is None else source.T / scales
        return target
    pair = (source.view(torch.uint8), target.view(torch.uint8)) if scales is None else (source, target)
    launch(
        _transpose, (cdiv(width, _TILE), cdiv(height, _TILE)), *pair, scales, height, width, source.stride(0),
        target.stride(0), TILE=_TILE, num_warps=8,
    )  # fmt: skip
    return target


@cache
def has_fp8_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9) and dtype == torch.bfloat16


@cache
def _scaled_mm_reads_strides(device: torch.device) -> bool:
    """PyTorch's kernel for Ada silently assumes contiguous matrices. Only Hopper's is known to respect strides."""
    return torch.cuda.get_device_capability(device) == (9, 0)


@kernel
def _transpose(
    source: Rows, target: Rows, scales: Pointer, height: Int, width: Int, source_stride: Int, target_stride: Int,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
    mask = (rows < height) & (columns < width)
    tile = tl.load(source + rows.to(tl.int64) * source_stride + columns, mask)
    if scales is not None:
        tile = (tile.to(tl.float32) * (1 / tl.load(scales))).to(target.dtype.element_ty)
    tl.store(target + columns.to(tl.int64) * target_stride + rows, tile, mask)
