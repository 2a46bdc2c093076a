"""Frozen weights in FP8 (e4m3), as operands of fp8_matmul.py.

    stored = fp8(W / scale)          scale = the power of two just under max(2 rms(W), absmax(W) / 224)

The scale is per tensor, because the backward matmul sums over W's rows. It leaves headroom for a folded adapter (see
linear.py) of up to 450 times W's rms; a value beyond that becomes NaN, and so stops the run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from strop.kernels.adapter import Adapter, b_lookup
from strop.kernels.fp8_matmul import transpose
from strop.kernels.fp8_rows import FP8, FP8_MAX, Fp8Rows, triton_writes_fp8
from strop.kernels.jit import Float, Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, launch


@dataclass(frozen=True)
class Fp8Weight:
    stored: Tensor  # FP8 [outputs, inputs + padding]
    scale: float
    dtype: torch.dtype
    padding: int = 0  # extra columns, for a folded adapter
    fp8_inputs: bool = False  # whether the layer's inputs are quantised to FP8 too, as in training

    margin = 0  # `materialize` returns W alone

    @staticmethod
    def of(parts: Sequence[Tensor], dtype: torch.dtype, padding: int = 0, fp8_inputs: bool = False) -> Fp8Weight:
        weight = torch.cat(list(parts)).float()
        rms, absmax = weight.square().mean().sqrt().item(), weight.abs().max().item()
        scale = 2.0 ** (math.frexp(max(2 * rms, absmax / 224))[1] - 1)
        stored = weight.new_zeros(len(weight), weight.shape[1] + padding, dtype=FP8)
        stored[:, : weight.shape[1]] = weight.div_(scale) if math.isfinite(absmax) else math.nan
        return Fp8Weight(stored, scale, dtype, padding, fp8_inputs)

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes

    @property
    def outputs(self) -> int:
        return len(self.stored)

    @property
    def inputs(self) -> int:
        return self.stored.shape[1] - self.padding

    def materialize(self) -> Tensor:
        return self.stored[:, : self.inputs].to(self.dtype).mul_(self.scale)


def forward_matrix(weight: Fp8Weight, adapter: Adapter | None) -> Fp8Rows:
    """[W  sB]; without an adapter, W."""
    if adapter is None:
        return _operand(weight.stored[:, : weight.inputs], weight)
    margin, rank = weight.stored[:, weight.inputs :], adapter.b.shape[1]
    if triton_writes_fp8():
        lookup = b_lookup(adapter.spans, weight.outputs, margin.device)
        launch(
            _write_b, (cdiv(weight.outputs, 32),), margin, adapter.b, lookup, weight.outputs, margin.stride(0),
            adapter.scale / weight.scale, RANK=rank, PADDING=weight.padding, ROWS=32,
        )  # fmt: skip
    else:
        for outputs, ranks, rows in adapter.parts():
            margin[outputs, ranks] = _overflow_to_nan(adapter.b[rows] * (adapter.scale / weight.scale))
    return _operand(weight.stored, weight)


def backward_matrix(weight: Fp8Weight, adapter: Adapter | None) -> Fp8Rows:
    """[W^T  A^T]; without an adapter, W^T."""
    outputs, inputs = weight.outputs, weight.inputs
    padding = weight.padding if adapter else 0
    matrix = transpose(weight.stored[:, :inputs], weight.stored.new_empty(inputs, outputs + padding))
    if adapter and triton_writes_fp8():
        launch(
            _write_a, (cdiv(inputs, 32),), matrix[:, outputs:], adapter.a, inputs, len(adapter.a), matrix.stride(0),
            1 / weight.scale, PADDING=padding, ROWS=32,
        )  # fmt: skip
    elif adapter:
        a = torch.nn.functional.pad(adapter.a.T, (0, padding - len(adapter.a)))
        matrix[:, outputs:] = _overflow_to_nan(a / weight.scale)
    return _operand(matrix, weight)


def _operand(matrix: Tensor, weight: Fp8Weight) -> Fp8Rows:
    return Fp8Rows(matrix, _equal_scales(weight.scale, len(matrix), matrix.device))


@cache
def _equal_scales(scale: float, count: int, device: torch.device) -> Tensor:
    return torch.full((count, 1), scale, device=device)


def _overflow_to_nan(x: Tensor) -> Tensor:
    return x.masked_fill(x.abs() > FP8_MAX, math.nan)


@kernel
def _store_or_nan(out: Pointer, x: Tile, mask: Tile) -> None:
    tl.store(out, tl.where(tl.abs(x) > 448.0, float("nan"), x), mask)


@kernel
def _write_b(
    margin: Rows, b: Pointer, lookup: Pointer, outputs: Int, stride: Int, factor: Float,
    RANK: tl.constexpr, PADDING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDING)[None, :]
    span, b_row = tl.load(lookup + rows, rows < outputs, -1), tl.load(lookup + outputs + rows, rows < outputs, 0)
    values = tl.load(b + b_row * RANK + columns % RANK, columns // RANK == span, 0.0)
    _store_or_nan(margin + rows.to(tl.int64) * stride + columns, values * factor, rows < outputs)


@kernel
def _write_a(
    margin: Rows, a: Pointer, inputs: Int, ranks: Int, stride: Int, factor: Float,
    PADDING: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDING)[None, :]
    values = tl.load(a + columns * inputs + rows, (columns < ranks) & (rows < inputs), 0.0)
    _store_or_nan(margin + rows.to(tl.int64) * stride + columns, values * factor, rows < inputs)
