"""The residual add, fused with the RMSNorm that follows it.

    h = (stream + update) * scale          y = norm(h) * weight          norm(x) = x / sqrt(mean(x^2) + eps)

Only Gemma has the scale, and it also norms the update before the add. Backward, with n = norm(x) and g = dy * weight:

    dx = (g - n * mean(g * n)) / sqrt(mean(x^2) + eps)          d weight = sum over the tokens of dy * n
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from strop.kernels.fp8_rows import attach_fp8, store_fp8
from strop.kernels.jit import Float, Int, Pointer, Rows, Tile, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, launch, next_power_of_2, use_triton
from strop.kernels.padded import padded_empty
from strop.kernels.pdl import wait_for_inputs
from strop.kernels.trainable import partial_sums, summed

_ROWS_IF_TRAINED = 8  # per program, when it also accumulates a weight's gradient


@dataclass(frozen=True)
class Update:
    """What a block adds to the residual stream. The add is deferred to the next norm's kernel."""

    values: Tensor
    norm: Tensor | None = None
    scale: Tensor | None = None  # one value


def add_norm(
    stream: Tensor, update: Update | None, weight: Tensor | None, eps: float, fp8: bool = False
) -> tuple[Tensor, Tensor]:
    """The new residual stream and its norm; with no `weight`, the stream twice.

    With `fp8`, the norm's output and the update's gradient also get FP8 copies (see fp8_rows.py).
    """
    if use_triton():
        parts = (update.values.contiguous(), update.norm, update.scale) if update else (None, None, None)
        return _AddNorm.apply(stream.contiguous(), *parts, weight, eps, fp8)
    if update:
        stream = stream + (update.values if update.norm is None else norm_plain(update.values, update.norm, eps))
        stream = stream if update.scale is None else stream * update.scale
    return stream, stream if weight is None else norm_plain(stream, weight, eps)


def norm_plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stream: Tensor, update: Tensor | None, update_norm: Tensor | None, scale: Tensor | None,
        weight: Tensor | None, eps: float, fp8: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        tokens, width = stream.shape
        h = stream if update is None else torch.empty_like(stream)
        y = padded_empty(stream, width)
        outputs = h, y, *attach_fp8(y, fp8 and weight is not None), y.stride(0)
        launch(_norm_forward, (tokens,), stream, update, update_norm, scale, weight, *outputs, eps, **_constants(width))
        inputs = None if weight is None else h, None if update_norm is None else update
        ctx.save_for_backward(*inputs, update_norm, scale, weight)
        ctx.eps, ctx.fp8 = eps, fp8
        ctx.set_materialize_grads(False)
        return h, y

    @staticmethod
    def backward(ctx: Any, dh: Tensor | None, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        h, update, update_norm, scale, weight = ctx.saved_tensors
        dh, dy = (None if x is None else contiguous_rows(x) for x in (dh, dy))
        like = next(x for x in (dh, dy) if x is not None)
        tokens, width = like.shape
        d_stream = padded_empty(like, width)
        d_update = d_stream if update is None else padded_empty(like, width)
        strides = (0 if x is None else x.stride(0) for x in (dh, dy, d_stream))
        _, need_update, need_update_norm, _, need_weight, *_ = ctx.needs_input_grad
        rows = _ROWS_IF_TRAINED if need_update_norm or need_weight else 1
        partials = [partial_sums(like, cdiv(tokens, rows), width, need) for need in (need_update_norm, need_weight)]
        fp8 = attach_fp8(d_update, ctx.fp8 and need_update)
        launch(
            _norm_backward, (cdiv(tokens, rows),), h, update, update_norm, scale, weight, dh, dy, d_stream, d_update,
            *fp8, *partials, tokens, *strides, ctx.eps, ROWS=rows, **_constants(width),
        )  # fmt: skip
        d_update_norm, d_weight = map(summed, partials)
        return d_stream, d_update if need_update else None, d_update_norm, None, d_weight, None, None


def _constants(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@kernel
def _normed(x: Tile, weight: Tile, eps: Float, WIDTH: tl.constexpr) -> Tile:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight.to(tl.float32)


@kernel
def _norm_gradient(dy: Tile, x: Tile, weight: Tile, eps: Float, WIDTH: tl.constexpr) -> Tile:
    x, g = x.to(tl.float32), dy * weight.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    return (g - x * (rstd * rstd * tl.sum(g * x) / WIDTH)) * rstd


@kernel
def _norm_forward(
    stream: Pointer, update: Pointer, update_norm: Pointer, scale: Pointer, weight: Pointer, h_out: Pointer,
    y_out: Rows, fp8_out: Pointer, scales: Pointer, y_stride: Int, eps: Float, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr = False,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    w = None if weight is None else tl.load(weight + columns, mask, 0.0)
    update_w = None if update_norm is None else tl.load(update_norm + columns, mask, 0.0)
    factor = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    wait_for_inputs(PDL)
    h = tl.load(stream + row * WIDTH + columns, mask, 0.0)
    if update is not None:
        u = tl.load(update + row * WIDTH + columns, mask, 0.0).to(tl.float32)
        if update_norm is not None:
            u = _normed(u, update_w, eps, WIDTH)
        h = ((h + u) * factor).to(h.dtype)
        tl.store(h_out + row * WIDTH + columns, h, mask)
    y = h if weight is None else _normed(h, w, eps, WIDTH)
    tl.store(y_out + row * y_stride + columns, y, mask)
    if fp8_out is not None:
        store_fp8(y.to(y_out.dtype.element_ty), fp8_out, scales, row, y_stride, columns, mask)


@kernel
def _norm_backward(
    h_in: Pointer, update: Pointer, update_norm: Pointer, scale: Pointer, weight: Pointer, dh: Rows, dy: Rows,
    d_stream: Rows, d_update: Rows, fp8_out: Pointer, scales: Pointer, d_update_norm: Pointer, d_weight: Pointer,
    tokens: Int, dh_stride: Int, dy_stride: Int, out_stride: Int, eps: Float,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    update_norm_acc, weight_acc = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for index in range(1 if ROWS == 1 else tl.minimum(ROWS, tokens - tl.program_id(0) * ROWS)):
        row = program * ROWS + index
        total = tl.zeros([BLOCK], tl.float32)
        if dh is not None:
            total = tl.load(dh + row * dh_stride + columns, mask, 0.0).to(tl.float32)
        if dy is not None:
            g = tl.load(dy + row * dy_stride + columns, mask, 0.0).to(tl.float32)
            if weight is not None:
                h = tl.load(h_in + row * WIDTH + columns, mask, 0.0)
                weight_acc += _normed(h, g, eps, WIDTH)
                g = _norm_gradient(g, h, tl.load(weight + columns, mask, 0.0), eps, WIDTH)
            total += g
        if scale is not None:
            total *= tl.load(scale).to(tl.float32)
        tl.store(d_stream + row * out_stride + columns, total, mask)
        if update is not None:
            u = tl.load(update + row * WIDTH + columns, mask, 0.0)
            update_norm_acc += _normed(u, total, eps, WIDTH)
            total = _norm_gradient(total, u, tl.load(update_norm + columns, mask, 0.0), eps, WIDTH)
            tl.store(d_update + row * out_stride + columns, total, mask)
        if fp8_out is not None:
            store_fp8(total.to(d_update.dtype.element_ty), fp8_out, scales, row, out_stride, columns, mask)
    if d_update_norm is not None:
        tl.store(d_update_norm + program * WIDTH + columns, update_norm_acc, mask)
    if d_weight is not None:
        tl.store(d_weight + program * WIDTH + columns, weight_acc, mask)
