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

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from strop.kernels import fp8_matmul, fp8_weights
from strop.kernels.adapter import Adapter, add_a_gradient, add_b_gradient, add_b_term, write_margin
from strop.kernels.dropout import Dropout, drop
from strop.kernels.dropout_matmul import project_back, project_down
from strop.kernels.fp8_rows import fp8_inputs_enabled, pop_fp8, to_fp8, write_padding
from strop.kernels.fp8_weights import Fp8Weight
from strop.kernels.frozen import Dense, Frozen
from strop.kernels.gate import take_deferred
from strop.kernels.launch import cdiv, contiguous_rows, use_triton, use_triton_dot
from strop.kernels.padded import PADDING, take_padded

# Up to so many rows, one matmul with W and A together gives u too, since one of its own would be mostly latency.
_MAX_JOINT_ROWS = 256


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
    x, margin = contiguous_rows(x), weight.margin
    if len(x) > _MAX_JOINT_ROWS:
        return _folded_forward(x, weight.stored, margin, bias, None)[0]
    return add_b_term(x @ weight.stored[:, :-margin].T, weight.stored[:-margin, -margin:], bias)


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
            _save(ctx, x, u := project_down(x, adapter.a, adapter.dropout))
        if not need_output:
            return x.new_empty(len(x), weight.outputs)
        if not adapter:
            return F.linear(x, base_weight(weight), bias)
        y = _lora_up(u, adapter, weight.outputs)
        return (y if bias is None else y.add_(bias)).addmm_(x, base_weight(weight).T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        adapter = ctx.adapter
        if adapter:
            x, u = ctx.saved_tensors
            du = _b_backward(adapter, dy, u)
            if ctx.deferred is None:
                _a_backward(adapter, x, du)
            else:
                ctx.deferred.append((adapter, du))
        if not ctx.needs_input_grad[0]:
            dx = None
        elif adapter and not (adapter.dropout and ctx.deferred):
            dx = project_back(du, adapter.a, adapter.dropout).addmm_(dy, base_weight(ctx.weight))
        else:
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
        y = fp8_matmul.matmul(rows, fp8_weights.forward_matrix(weight, folded), weight.dtype, bias)
        if adapter and not folded:
            y += _lora_up(u, adapter, weight.outputs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, adapter, dx = ctx.weight, ctx.adapter, None
        if adapter:
            x, u = ctx.saved_tensors
            if weight.padding and use_triton():
                add_a_gradient(adapter, x, du := add_b_gradient(adapter, dy, u).to(u.dtype))
            else:
                _a_backward(adapter, x, du := _b_backward(adapter, dy, u))
        if ctx.needs_input_grad[0]:
            rows = to_fp8(dy)
            folded = adapter if weight.padding and not adapter.dropout else None
            if folded:
                write_padding(rows, du)
            dx = fp8_matmul.matmul(rows, fp8_weights.backward_matrix(weight, folded), weight.dtype)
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


def _save(ctx: Any, x: Tensor, u: Tensor) -> None:
    ctx.deferred = take_deferred(x, ctx.adapter)
    if ctx.deferred is None:
        ctx.save_for_backward(x, u)
    else:  # u may lie in x's buffer, and would keep all of that
        ctx.save_for_backward(None, u.clone(memory_format=torch.contiguous_format))


def _b_backward(adapter: Any, dy: Tensor, u: Tensor) -> Tensor:
    """Accumulate dB, and return du."""
    b, du = _scaled_b(adapter, u.dtype), torch.empty_like(u)
    for outputs, ranks, rows in adapter.parts():
        torch.mm(dy[:, outputs], b[rows], out=du[:, ranks])
        adapter.b.grad[rows].add_(dy[:, outputs].T @ u[:, ranks], alpha=adapter.scale)
    return du


def _a_backward(adapter: Any, x: Tensor, du: Tensor) -> None:
    if adapter.dropout and use_triton_dot():
        add_a_gradient(adapter, x, du)
    else:
        adapter.a.grad.add_(du.T @ drop(x, adapter.dropout))


class _Folded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Any, weight: Frozen, bias: Tensor | None, adapter: Adapter) -> Tensor:
        augmented, margin = weight.materialize(), weight.margin
        write_margin(adapter, augmented, margin)
        y, u = _folded_forward(x, augmented, margin, bias, adapter.dropout)
        ctx.weight, ctx.adapter = weight, adapter
        _save(ctx, x, u)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, u), adapter, dy = ctx.saved_tensors, ctx.adapter, contiguous_rows(dy)
        augmented, margin = ctx.weight.materialize(), ctx.weight.margin
        if not ctx.weight.keeps_adapter:
            write_margin(adapter, augmented, margin)
        padded, du = _with_padding(dy, margin)
        du.copy_(add_b_gradient(adapter, dy, u))
        if ctx.deferred is None:
            add_a_gradient(adapter, x, du)
        else:
            ctx.deferred.append((adapter, du))
        if not ctx.needs_input_grad[0]:
            dx = None
        elif adapter.dropout and ctx.deferred:
            dx = dy @ augmented[:-margin, :-margin]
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
