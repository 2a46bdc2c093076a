"""Linear layers and embedding tables whose own weights are trained.

    y = x W^T + bias          dx = dy W          dW += dy^T x

The weights are in the arithmetic's type. Their gradients are added in place to fp32 sums, inside the matmul.
With FP8, y and dx come from operands that are rounded for each matmul, and dW still from 16-bit x and dy.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from strop.kernels import fp8_matmul
from strop.kernels.fp8_rows import fp8_inputs_enabled, to_fp8


class TrainableMatrix(NamedTuple):
    values: Tensor
    gradient: Tensor  # fp32


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """fp32 total += a b, for matrices or batches of them."""
    add: Any = torch.addmm if total.ndim == 2 else torch.baddbmm
    if a.is_cuda and a.dtype != total.dtype:
        add(total, a, b, out_dtype=total.dtype, out=total)
    else:
        add(total, a.float(), b.float(), out=total)


def partial_sums(like: Tensor, programs: int, size: int, wanted: bool) -> Tensor | None:
    """Where each of a kernel's programs leaves its tokens' part of a small weight's gradient, if that is `wanted`."""
    return like.new_empty(programs, size, dtype=torch.float32) if wanted else None


def summed(parts: Tensor | None) -> Tensor | None:
    return None if parts is None else parts.sum(0)


def trainable_linear(
    weight: TrainableMatrix, bias: Tensor | None, x: Tensor, need_output: bool = True, fp8: bool = False
) -> Tensor:
    """Recomputation does not `need_output` of a layer's last matmul, only what its backward pass saves."""
    return _Linear.apply(x, bias, weight, need_output, fp8 and fp8_inputs_enabled())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: TrainableMatrix, need_output: bool, fp8: bool
    ) -> Tensor:
        rounded = (to_fp8(x), to_fp8(weight.values, padding=0)) if fp8 else None
        ctx.weight, ctx.scales = weight, rounded and rounded[1].scales
        ctx.save_for_backward(x)
        if not need_output:
            return x.new_empty(len(x), len(weight.values))
        if rounded:
            return fp8_matmul.matmul(*rounded, x.dtype, bias)
        return torch.nn.functional.linear(x, weight.values, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        add_matmul(ctx.weight.gradient, dy.T, *ctx.saved_tensors)
        if ctx.scales is None:
            dx = dy @ ctx.weight.values
        else:
            dx = fp8_matmul.matmul(to_fp8(dy), fp8_matmul.transposed(ctx.weight.values, ctx.scales), dy.dtype)
        return dx, dy.sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None, None, None, None


def look_up(table: Tensor, ids: Tensor, padding: int | None) -> Tensor:
    """Rows of a leaf with an fp32 `.grad`. As in transformers, the `padding` token's row gets no gradient from this."""
    return _LookUp.apply(table, ids, padding)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.gradient, ctx.ids, ctx.padding = table.grad, ids, padding
        return table[ids]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, ...]:
        # Autograd's own would make a whole table of zeros each time, and sum a frequent token's rows in 16 bits.
        rows = dy.float() if ctx.padding is None else dy * (ctx.ids != ctx.padding).float()[:, None]
        ctx.gradient.index_add_(0, ctx.ids, rows)
        return None, None, None


def look_up_some(table: Tensor, ids: Tensor, trained_ids: Tensor, leaf: Tensor, padding: int | None) -> Tensor:
    """Rows of a frozen table. Those of the `trained_ids` are copies of the leaf's, which gets their gradient."""
    return _LookUpSome.apply(table, ids, trained_ids, leaf, padding)


class _LookUpSome(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, trained_ids: Tensor, leaf: Tensor, padding: int | None) -> Tensor:
        ctx.gradient, ctx.ids, ctx.trained_ids, ctx.padding = leaf.grad, ids, trained_ids[:, None], padding
        return table[ids]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, ...]:
        one_hot = (ctx.trained_ids == ctx.ids) & (ctx.ids != (-1 if ctx.padding is None else ctx.padding))
        add_matmul(ctx.gradient, one_hot.to(dy.dtype), dy)
        return None, None, None, None, None
