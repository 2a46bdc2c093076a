"""LoRA's matmuls with A, with dropout fused in, so that neither the mask nor drop(x) is written to memory.

u = drop(x) A^T          dx = drop(du A) + ...
"""

from __future__ import annotations

import torch
from torch import Tensor

from strop.kernels.dropout import Dropout, drop, keep_mask, read_rng
from strop.kernels.jit import Float, Int, Pointer, Rows, Strided, kernel, tl
from strop.kernels.launch import cdiv, contiguous_rows, dot_block, hopper, launch, use_triton_dot


def project_down(x: Tensor, a: Tensor, dropout: Dropout | None, out: Tensor | None = None) -> Tensor:
    """u = drop(x) A^T, of shape [tokens, len(a)]. A is cast to x's dtype."""
    a = a.to(x.dtype)
    out = x.new_empty(len(x), len(a)) if out is None else out
    if dropout and use_triton_dot():
        return _launch(contiguous_rows(x), a.T, dropout, out, backward=False)
    return torch.mm(drop(x, dropout), a.T, out=out)


def project_back(du: Tensor, a: Tensor, dropout: Dropout | None) -> Tensor:
    """drop(du A): the adapter's term of dx."""
    a = a.to(du.dtype)
    if dropout and use_triton_dot():
        return _launch(du, a, dropout, du.new_empty(len(du), a.shape[1]), backward=True)
    return drop(du @ a, dropout)


def _tiles(inputs: int, outputs: int, backward: bool) -> tuple[int, int, int, int, int]:
    """BLOCK_M (tokens), the largest BLOCK_N and BLOCK_K, num_warps and num_stages."""
    if not hopper():
        return 64, 128, 32, 4, 3
    if backward:
        return (128, 128, 32, 4, 3) if inputs >= 128 else (128, 64, 64, 4, 2)
    return (128, 256, 64, 8, 3) if outputs >= 256 else (64, 128, 64, 4, 4)


def _launch(left: Tensor, right: Tensor, dropout: Dropout, out: Tensor, backward: bool) -> Tensor:
    block_m, block_n, block_k, warps, stages = _tiles(len(right), right.shape[1], backward)
    block_k, block_n = min(dot_block(right.shape[0]), block_k), min(dot_block(right.shape[1]), block_n)
    launch(
        _dropout_matmul, (cdiv(len(left), block_m) * cdiv(right.shape[1], block_n),), left, right, out,
        *dropout.arguments, len(left), *right.shape, left.stride(0), *right.stride(), out.stride(0), BACKWARD=backward,
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


@kernel
def _dropout_matmul(
    left: Rows, right: Strided, out: Rows, rng: Pointer, site: Float, tokens: Int, inputs: Int, outputs: Int,
    left_stride: Int, input_stride: Int, output_stride: Int, out_stride: Int,
    BACKWARD: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    column_tiles = tl.cdiv(outputs, BLOCK_N)
    rows = (tl.program_id(0) // column_tiles * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    columns = tl.program_id(0) % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    seed, threshold, scale = read_rng(rng, site)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    lefts = left + rows * left_stride + tl.arange(0, BLOCK_K)[None, :]
    rights = tl.arange(0, BLOCK_K)[:, None] * input_stride + columns * output_stride
    for start in range(0, inputs, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.load(lefts + start, (rows < tokens) & (inner[None, :] < inputs), 0.0)
        if not BACKWARD:
            x = tl.where(keep_mask(rows, inner[None, :], seed, threshold), x, 0.0)
        ptrs = right + start * input_stride + rights
        acc = tl.dot(x, tl.load(ptrs, (inner[:, None] < inputs) & (columns < outputs), 0.0), acc)
    acc *= scale
    if BACKWARD:
        acc = tl.where(keep_mask(rows, columns, seed, threshold), acc, 0.0)
    tl.store(out + rows * out_stride + columns, acc, (rows < tokens) & (columns < outputs))
