"""A frozen linear layer with LoRA adapters.

    u = drop(x) A^T          y = x W^T + s u B^T + bias
    du = s dy B              dx = dy W + drop(du A)          dA = du^T drop(x)          dB = s dy^T u

Done as written, the adapter's terms cost a second read and write of y and dx. Folding avoids that: the weight is stored
with a margin of extra rows and columns for A and B, and u and du go in the padding of x and dy (see padded.py). With
this augmented weight M, the base matmuls compute the adapter's terms too:

    M = | W  sB |          y = [x u] M[:outputs]^T          dx = [dy du] M[:, :inputs]
        | A     |

If the adapter is too large to fold, its term is written first and the base matmul adds to it. That matmul is
compute-bound, so the extra read costs little. FP8 weights are folded too, so the adapter's terms in y and dx are then
computed in FP8, but dA and dB still come from 16-bit x and dy.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from strop.kernels import fp8_weights
from strop.kernels.adapter import Adapter, accumulate, write_margin
from strop.kernels.dropout import Dropout, drop
from strop.kernels.dropout_matmul import project_back, project_down
from strop.kernels.fp8_rows import fp8_inputs_enabled, pop_fp8, to_fp8, write_padding
from strop.kernels.fp8_weights import Fp8Weight
from strop.kernels.frozen import Dense, Frozen
from strop.kernels.launch import cdiv, contiguous_rows, use_triton, use_triton_dot
from strop.kernels.padded import PADDING, take_padded


def margin_for(ranks: int) -> int:
    """The margin needed to fold adapters whose ranks add up to `ranks`; 0 if they are too large for folding to pay."""
    return cdiv(ranks, 64) * 64 if ranks <= PADDING else 0


def linear(x: Tensor, weight: Frozen, bias: Tensor | None, adapter: Adapter | None, need_output: bool = True) -> Tensor:
    """Without `need_output`, y is left empty: recomputation needs only what its last matmul saves for backward."""
    x = contiguous_rows(x)
    if isinstance(weight, Fp8Weight) and weight.fp8_inputs and fp8_inputs_enabled():
        return _Fp8.apply(x, adapter and adapter.a, weight, bias, adapter, need_output)
    if need_output and adapter and weight.margin and use_triton():
        return _Folded.apply(x, adapter.a, weight, bias, adapter)
    # Passing `a` tells autograd that the backward pass is wanted, even where x needs no gradient.
    return _Unfolded.apply(x, adapter and adapter.a, weight, bias, adapter, need_output)


def linear_with_margin(x: Tensor, weight: Dense, bias: Tensor | None) -> Tensor:
    """Without gradients or dropout, for a weight whose margin already holds its adapter."""
    return _folded_forward(contiguous_rows(x), weight.stored, weight.margin, bias, None)[0]


def base_weight(weight: Frozen) -> Tensor:
    augmented = weight.materialize()
    return augmented[: augmented.shape[0] - weight.margin, : augmented.shape[1] - weight.margin]


class _Unfolded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Any, weight: Frozen, bias: Tensor | None, adapter: Adapter | None, need_output: bool
    ) -> Tensor:
        ctx.weight, ctx.adapter = weight, adapter
        if adapter:
            ctx.save_for_backward(x, u := project_down(x, adapter.a, adapter.dropout))
        if not need_output:
            return x.new_empty(len(x), weight.outputs)
        if not adapter:
            return F.linear(x, base_weight(weight), bias)
        y = _lora_up(u, adapter, weight.outputs)
        return (y if bias is None else y.add_(bias)).addmm_(x, base_weight(weight).T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        adapter, dx = ctx.adapter, None
        if adapter:
            du = _lora_backward(adapter, dy, *ctx.saved_tensors)
            if ctx.needs_input_grad[0]:
                dx = project_back(du, adapter.a, adapter.dropout).addmm_(dy, base_weight(ctx.weight))
        elif ctx.needs_input_grad[0]:
            dx = dy @ base_weight(ctx.weight)
        return dx, None, None, None, None, None


class _Fp8(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Any, weight: Fp8Weight, bias: Tensor | None, adapter: Adapter | None, need_output: bool
    ) -> Tensor:
        ctx.weight, ctx.adapter = weight, adapter
        if adapter:
            ctx.save_for_backward(x, u := project_down(x, adapter.a, adapter.dropout))
        if not need_output:
            pop_fp8(x)
            return x.new_empty(len(x), weight.outputs)
        rows = to_fp8(x)
        folded = adapter if weight.padding else None
        if folded:
            write_padding(rows, u)
        y = fp8_weights.matmul(rows, fp8_weights.forward_matrix(weight, folded), weight, bias)
        if adapter and not folded:
            y += _lora_up(u, adapter, weight.outputs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, adapter, dx = ctx.weight, ctx.adapter, None
        if adapter:
            x, u = ctx.saved_tensors
            if weight.padding and use_triton():
                b = _scaled_b(adapter, x.dtype)
                scaled_bs = (b[rows] for *_, rows in adapter.parts())
                du = _fused_backward(adapter, dy, x, u, scaled_bs, torch.empty_like(u))
            else:
                du = _lora_backward(adapter, dy, x, u)
        if ctx.needs_input_grad[0]:
            rows = to_fp8(dy)
            folded = adapter if weight.padding and not adapter.dropout else None
            if folded:
                write_padding(rows, du)
            dx = fp8_weights.matmul(rows, fp8_weights.backward_matrix(weight, folded), weight)
            if adapter and not folded:
                dx += project_back(du, adapter.a, adapter.dropout)
        return dx, None, None, None, None, None


def _lora_up(u: Tensor, adapter: Adapter, width: int) -> Tensor:
    """s u B^T: the adapter's term of y."""
    b = _scaled_b(adapter, u.dtype)
    y = (u.new_empty if len(b) == width else u.new_zeros)(len(u), width)
    for outputs, ranks, rows in adapter.parts():
        torch.mm(u[:, ranks], b[rows].T, out=y[:, outputs])
    return y


def _scaled_b(adapter: Adapter, dtype: torch.dtype) -> Tensor:
    return torch.mul(adapter.b, adapter.scale, out=torch.empty_like(adapter.b, dtype=dtype))


def _lora_backward(adapter: Any, dy: Tensor, x: Tensor, u: Tensor) -> Tensor:
    """Accumulate dA and dB, and return du."""
    b, du = _scaled_b(adapter, x.dtype), torch.empty_like(u)
    for outputs, ranks, rows in adapter.parts():
        torch.mm(dy[:, outputs], b[rows], out=du[:, ranks])
        adapter.b.grad[rows].add_(dy[:, outputs].T @ u[:, ranks], alpha=adapter.scale)
    if adapter.dropout and use_triton_dot():
        accumulate(adapter.a.grad.T, x, du, dropout=adapter.dropout)
    else:
        adapter.a.grad.add_(du.T @ drop(x, adapter.dropout))
    return du


def _fused_backward(adapter: Any, dy: Tensor, x: Tensor, u: Tensor, scaled_bs: Iterable[Tensor], du: Tensor) -> Tensor:
    """`_lora_backward` with one read of dy, writing into `du`. `scaled_bs` has each projection's sB."""
    sums = torch.zeros_like(u, dtype=torch.float32)
    for (outputs, ranks, rows), b in zip(adapter.parts(), scaled_bs, strict=True):
        accumulate(adapter.b.grad[rows], dy[:, outputs], u[:, ranks], adapter.scale, (b, sums[:, ranks]))
    accumulate(adapter.a.grad.T, x, du.copy_(sums)[:, : len(adapter.a)], dropout=adapter.dropout)
    return du


class _Folded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Any, weight: Frozen, bias: Tensor | None, adapter: Adapter) -> Tensor:
        augmented, margin = weight.materialize(), weight.margin
        write_margin(adapter, augmented, margin)
        y, u = _folded_forward(x, augmented, margin, bias, adapter.dropout)
        ctx.weight, ctx.adapter = weight, adapter
        ctx.save_for_backward(x, u)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, u), adapter, dy = ctx.saved_tensors, ctx.adapter, contiguous_rows(dy)
        augmented, margin = ctx.weight.materialize(), ctx.weight.margin
        if not ctx.weight.keeps_adapter:
            write_margin(adapter, augmented, margin)
        padded, du = _with_padding(dy, margin)
        scaled_bs = (augmented[outputs, -margin:][:, ranks] for outputs, ranks, _ in adapter.parts())
        _fused_backward(adapter, dy, x, u, scaled_bs, du)
        if not ctx.needs_input_grad[0]:
            dx = None
        elif adapter.dropout:  # the mask applies only to the adapter's term, so that cannot be folded
            ranks, a, w = len(adapter.a), augmented[-margin:, :-margin], augmented[:-margin, :-margin]
            dx = project_back(du[:, :ranks], a[:ranks], adapter.dropout).addmm_(dy, w)
        else:
            dx = _folded_matmul(padded, dy, du, augmented[:, :-margin].T, None)
        return dx, None, None, None, None


def _folded_forward(
    x: Tensor, augmented: Tensor, margin: int, bias: Tensor | None, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    """y and u."""
    padded, u = _with_padding(x, margin)
    project_down(x, augmented[-margin:, :-margin], dropout, out=u)
    return _folded_matmul(padded, x, u, augmented[:-margin], bias), u


def _with_padding(x: Tensor, margin: int) -> tuple[Tensor | None, Tensor]:
    """[x u] as one matrix if x is in a padded buffer, else None; and either way an empty u of `margin` columns."""
    xu = take_padded(x)
    if xu is None:
        return None, x.new_empty(len(x), margin)
    xu = xu[:, : x.shape[1] + margin]
    return xu, xu[:, -margin:]


def _folded_matmul(xu: Tensor | None, x: Tensor, u: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[x u] weight^T."""
    if xu is not None:
        return F.linear(xu, weight, bias)
    return F.linear(u, weight[:, x.shape[1] :], bias).addmm_(x, weight[:, : x.shape[1]].T)
