"""A frozen linear layer with LoRA adapters.

    u = drop(x) A^T          y = x W^T + s u B^T + bias
    du = s dy B              dx = dy W + drop(du A)          dA = du^T drop(x)          dB = s dy^T u

Done as written, the adapter's share of y and dx costs a second read and write of each. The folded form keeps the
adapter in the weight's margin, and u and du in the room beside x and dy, so that the big products do that work:

    M = | W  sB |          y = [x u] M[:outputs]^T          dx = [dy du] M[:, :inputs]
        | A     |
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as product

from strop.kernels.adapter import Adapter, accumulate, place
from strop.kernels.dropout import drop
from strop.kernels.frozen import Dense, Frozen
from strop.kernels.launch import blocks, tuned
from strop.kernels.room import ROOM, claim


def margin_for(ranks: int) -> int:
    """The margin that folds adapters whose ranks add up to `ranks`; 0 where that many do not pay."""
    return blocks(ranks, 64) * 64 if ranks <= ROOM else 0


def linear(x: Tensor, weight: Frozen, bias: Tensor | None, adapter: Adapter | None, read: bool = True) -> Tensor:
    """Unless the output is `read`, it is left empty, and only the backward pass is prepared."""
    if read and adapter and weight.margin and tuned():
        return _Folded.apply(x, adapter.a, weight, bias, adapter)
    # Passing `a` tells autograd that the backward pass is wanted, even where x needs no gradient.
    return _Plain.apply(x, adapter and adapter.a, weight, bias, adapter, read)


def matrix(weight: Frozen) -> Tensor:
    frame = weight.framed()
    return frame[: frame.shape[0] - weight.margin, : frame.shape[1] - weight.margin]


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, _: Any, weight: Frozen, bias: Tensor | None, adapter: Adapter | None, read: bool
    ) -> Tensor:
        ctx.weight, ctx.adapter = weight, adapter
        y = product(x, matrix(weight), bias) if read else x.new_empty(len(x), weight.outputs)
        if adapter:
            u = _dropped(x, adapter) @ adapter.a.to(x.dtype).T
            b = adapter.b.to(x.dtype)
            for outputs, ranks, rows in adapter.parts() if read else ():
                y[:, outputs].addmm_(u[:, ranks], b[rows].T, alpha=adapter.scale)
            ctx.save_for_backward(x, u)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        adapter = ctx.adapter
        dx = dy @ matrix(ctx.weight) if ctx.needs_input_grad[0] else None
        if adapter:
            x, u = ctx.saved_tensors
            a, b, du = adapter.a.to(x.dtype), (adapter.b * adapter.scale).to(x.dtype), torch.empty_like(u)
            for outputs, ranks, rows in adapter.parts():
                torch.mm(dy[:, outputs], b[rows], out=du[:, ranks])
                adapter.b.grad[rows].add_(dy[:, outputs].T @ u[:, ranks], alpha=adapter.scale)
            adapter.a.grad.add_(du.T @ _dropped(x, adapter))
            if dx is not None:
                dx = drop(du @ a, adapter.dropout, onto=dx) if adapter.dropout else dx.addmm_(du, a)
        return dx, None, None, None, None, None


def _dropped(x: Tensor, adapter: Adapter) -> Tensor:
    return drop(x, adapter.dropout) if adapter.dropout else x


class _Folded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Any, weight: Frozen, bias: Tensor | None, adapter: Adapter) -> Tensor:
        frame, margin = weight.framed(), weight.margin
        place(adapter, frame, margin)
        whole, u = _beside(x, margin)
        torch.mm(_dropped(x, adapter), frame[-margin:, :-margin].T, out=u)
        ctx.weight, ctx.adapter = weight, adapter
        ctx.save_for_backward(x, u)
        return _joint_product(whole, x, u, frame[:-margin], bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, u), adapter = ctx.saved_tensors, ctx.adapter
        dy = dy if dy.stride(1) == 1 else dy.contiguous()  # as after a transpose; the kernels take only rows apart
        frame, margin = ctx.weight.framed(), ctx.weight.margin
        if not isinstance(ctx.weight, Dense):  # whose frame still holds the adapter
            place(adapter, frame, margin)
        sums = torch.zeros_like(u, dtype=torch.float32)
        for outputs, ranks, rows in adapter.parts():
            through = frame[outputs, -margin:][:, ranks], sums[:, ranks]
            accumulate(adapter.b.grad[rows], dy[:, outputs], u[:, ranks], adapter.scale, through)
        whole, du = _beside(dy, margin)
        du.copy_(sums)
        accumulate(adapter.a.grad.T, _dropped(x, adapter), du[:, : len(adapter.a)], 1.0)
        if not ctx.needs_input_grad[0]:
            dx = None
        elif adapter.dropout:  # whose mask is on the adapter's share alone
            dx = drop(du @ frame[-margin:, :-margin], adapter.dropout, onto=dy @ frame[:-margin, :-margin])
        else:
            dx = _joint_product(whole, dy, du, frame[:, :-margin].T, None)
        return dx, None, None, None, None


def _beside(x: Tensor, margin: int) -> tuple[Tensor | None, Tensor]:
    """x with `margin` more columns if it has the room, and a place for that many columns in any case."""
    whole = claim(x)
    if whole is None:
        return None, x.new_empty(len(x), margin)
    whole = whole[:, : x.shape[1] + margin]
    return whole, whole[:, -margin:]


def _joint_product(whole: Tensor | None, x: Tensor, u: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[x u] weight^T."""
    if whole is not None:
        return product(whole, weight, bias)
    return product(x, weight[:, : x.shape[1]], bias).addmm_(u, weight[:, x.shape[1] :].T)
