"""DoRA: each row of the adapted weight is scaled to a trained length, its magnitude m.

    y = g * (x V^T) + bias          V = W + s B A          g = m / |V|          |V| is each row's L2 norm

As in PEFT, the norm has no gradient. V is never formed, since |V|^2 = |W|^2 + rowsum(B * (2 s W A^T + s^2 B A A^T)).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from strop.kernels.adapter import Adapter
from strop.kernels.fp8_rows import pop_fp8
from strop.kernels.frozen import Frozen
from strop.kernels.jit import Int, Pointer, Rows, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, launch, use_triton
from strop.kernels.linear import base_weight, linear
from strop.kernels.padded import padded_empty

_TOKENS, _COLUMNS, _TOKENS_SUMMED = 16, 256, 128


def dora_linear(x: Tensor, weight: Frozen, bias: Tensor | None, adapter: Adapter) -> Tensor:
    norms = row_norms(weight, adapter)
    return _Scaled.apply(linear(x, weight, None, adapter), row_scales(adapter, norms), bias, adapter, norms)


@torch.no_grad()
def row_norms(weight: Frozen, adapter: Adapter) -> Tensor:
    """|V|, in fp32."""
    w, a = base_weight(weight), adapter.a.float()
    b = a.new_zeros(len(w), len(a))
    for outputs, ranks, rows in adapter.parts():
        b[outputs, ranks] = adapter.b[rows]
    terms = torch.addmm((w @ a.to(w.dtype).T).float(), b, a @ a.T, beta=2 * adapter.scale, alpha=adapter.scale**2)
    squares = torch.linalg.vector_norm(w, dim=1, dtype=torch.float32).square_()
    return squares.add_(terms.mul_(b).sum(1)).clamp_(min=1e-24).sqrt_()


@torch.no_grad()
def row_scales(adapter: Adapter, norms: Tensor) -> Tensor:
    """g, which is 1 for the projections that are not adapted."""
    assert adapter.magnitude is not None
    scales = torch.ones_like(norms)
    for outputs, _, rows in adapter.parts():
        torch.div(adapter.magnitude[rows], norms[outputs], out=scales[outputs])
    return scales


@torch.no_grad()
def start_magnitudes(weight: Frozen, adapter: Adapter | None) -> None:
    """Those that are still NaN become their rows' norms, so that the layer starts as LoRA's would."""
    if adapter and adapter.magnitude is not None and adapter.magnitude.isnan().any():
        norms = row_norms(weight, adapter)
        adapter.magnitude.copy_(torch.cat([norms[outputs] for outputs, *_ in adapter.parts()]))


def scale_columns(y: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """y * scales + bias. The scales are so near 1 that they must stay in fp32."""
    if not use_triton():
        return (y * scales if bias is None else torch.addcmul(bias.float(), y, scales)).to(y.dtype)
    y, out = y.contiguous(), y.new_empty(y.shape)
    grid = cdiv(len(y), _TOKENS), cdiv(y.shape[1], _COLUMNS)
    launch(_scale, grid, y, scales, bias, out, len(y), WIDTH=y.shape[1], TOKENS=_TOKENS, COLUMNS=_COLUMNS)
    return out


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, scales: Tensor, bias: Tensor | None, adapter: Adapter, norms: Tensor) -> Tensor:
        ctx.adapter, out = adapter, scale_columns(y, scales, bias)
        if bias is None:  # the next operation mostly saves the output anyway, and it is y but for the scales
            ctx.save_for_backward(out, scales, (norms * scales).where(scales != 0, torch.inf))
        else:
            ctx.save_for_backward(y, scales, norms)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (y, scales, divisors), adapter = ctx.saved_tensors, ctx.adapter
        pop_fp8(d_out)
        if use_triton():
            d_out, dy, sums = contiguous_rows(d_out), padded_empty(y, y.shape[1]), torch.zeros_like(scales)
            launch(
                _scale_backward, (cdiv(len(y), _TOKENS_SUMMED), cdiv(y.shape[1], _COLUMNS)), y.contiguous(), scales,
                d_out, dy, sums, len(y), d_out.stride(0), dy.stride(0),
                WIDTH=y.shape[1], TOKENS=_TOKENS, COLUMNS=_COLUMNS, SUMMED=_TOKENS_SUMMED,
            )  # fmt: skip
        else:
            dy, sums = (d_out * scales).to(y.dtype), (d_out.float() * y).sum(0)
        for outputs, _, rows in adapter.parts():
            adapter.magnitude.grad[rows].addcdiv_(sums[outputs], divisors[outputs])
        return dy, None, None, None, None


@kernel
def _scale(
    y: Pointer, scales: Pointer, bias: Pointer, out: Pointer, tokens: Int,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < tokens) & (columns < WIDTH)
    values = tl.load(y + rows * WIDTH + columns, mask).to(tl.float32) * tl.load(scales + columns, columns < WIDTH)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, values, mask)


@kernel
def _scale_backward(
    y: Pointer, scales: Pointer, d_out: Rows, dy: Rows, sums: Pointer, tokens: Int, d_out_stride: Int, dy_stride: Int,
    WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, SUMMED: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    scale = tl.load(scales + columns, columns < WIDTH, 0.0)[None, :]
    total = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for start in range(0, SUMMED, TOKENS):
        rows = (tl.program_id(0) * SUMMED + start + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        mask = (rows < tokens) & (columns[None, :] < WIDTH)
        gradient = tl.load(d_out + rows * d_out_stride + columns[None, :], mask, 0.0).to(tl.float32)
        total += gradient * tl.load(y + rows * WIDTH + columns[None, :], mask, 0.0).to(tl.float32)
        tl.store(dy + rows * dy_stride + columns[None, :], gradient * scale, mask)
    tl.atomic_add(sums + columns, tl.sum(total, 0), columns < WIDTH, "relaxed")
