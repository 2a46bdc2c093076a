"""Cross-entropy through the head, a few rows of logits at a time, at supervised positions only.

    logits = cap * tanh(scale * (h W^T + bias) / cap)          loss = logsumexp(logits) - logits[target]
    dh = (softmax(logits) - onehot(target)) * scale * (1 - (logits / cap)^2) W

Most models have no bias, scale or cap. The gradient is worked out with the loss and takes the place of its input,
so no logits outlive their slice.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from strop.kernels.launch import Float, Pointer, Tile, kernel, launch, power_of_two, tl, tuned
from strop.kernels.learned import add_product


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    # Where the head is trained: the fp32 sums that its gradients are added to.
    gradient: Tensor | None = None
    bias_gradient: Tensor | None = None


def head_loss(hidden: Tensor, head: Head, targets: Tensor, factor: float | None, slice_rows: int) -> Tensor:
    """fp32 [2]: the sum of the rows' losses, and how many rows have their target as the likeliest token.

    Given `factor`, `hidden` is overwritten with the gradient of that multiple of the sum.
    """
    scores = hidden.new_empty(len(hidden), 2, dtype=torch.float32)
    buffer = hidden.new_empty(slice_rows, len(head.weight))  # one size, so that the allocator keeps one block for it
    for h, wanted, out in zip(*(x.split(slice_rows) for x in (hidden, targets, scores)), strict=True):
        logits = torch.mm(h, head.weight.T, out=buffer[: len(h)])
        if head.bias is not None:
            logits += head.bias
        (_score if tuned() else _score_plain)(logits, head, wanted, out, (factor or 0.0) * head.scale)
        if factor is None:
            continue
        if head.gradient is not None:
            add_product(head.gradient, logits.T, h)
        if head.bias_gradient is not None:
            head.bias_gradient.add_(logits.sum(0, dtype=torch.float32))
        torch.mm(logits, head.weight, out=h)
    return scores.sum(0)


def _score_plain(logits: Tensor, head: Head, targets: Tensor, scores: Tensor, factor: float) -> None:
    at_target = torch.arange(len(logits), device=logits.device), targets
    bent = torch.tanh(logits.float() * (head.scale / head.cap)) if head.cap else None
    x = bent * head.cap if bent is not None and head.cap else logits if head.scale == 1 else logits.float() * head.scale
    log_p = x.log_softmax(1, dtype=torch.float32)
    scores[:, 0] = -log_p[at_target]
    scores[:, 1] = log_p[at_target] >= log_p.amax(1)
    p = log_p.exp_()
    p[at_target] -= 1
    torch.mul(p if bent is None else p * (1 - bent.square()), factor, out=logits)


def _score(logits: Tensor, head: Head, targets: Tensor, scores: Tensor, factor: float) -> None:
    rows, vocabulary = logits.shape
    block = min(power_of_two(vocabulary), 16384)
    warps = max(block // 1024, 1)
    constants = {"SCALE": head.scale, "CAP": head.cap, "VOCABULARY": vocabulary, "BLOCK": block}
    launch(_softmax, (rows,), logits, targets, scores, factor, **constants, num_warps=warps)


@kernel
def _bent(raw: Tile, SCALE: tl.constexpr, CAP: tl.constexpr) -> Tile:
    x = raw.to(tl.float32)
    return x * SCALE if CAP is None else CAP - 2 * CAP / (1 + tl.exp(x * (2 * SCALE / CAP)))


@kernel
def _softmax(
    logits: Pointer, targets: Pointer, scores: Pointer, factor: Float,
    SCALE: tl.constexpr, CAP: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    target = tl.load(targets + row).to(tl.int32)
    of_target = _bent(tl.load(logits + target), SCALE, CAP)
    top, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = _bent(tl.load(logits + columns, columns < VOCABULARY, 0.0), SCALE, CAP)
        x = tl.where(columns < VOCABULARY, x, float("-inf"))
        higher = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(x - higher))
        top = higher
    log_total = top + tl.log(total)
    tl.store(scores + 2 * row, log_total - of_target)
    tl.store(scores + 2 * row + 1, (of_target >= top).to(tl.float32))
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    # From the end, which is the part still in the cache.
    for index in range(tl.cdiv(VOCABULARY, BLOCK)):
        columns = (tl.cdiv(VOCABULARY, BLOCK) - 1 - index) * BLOCK + tl.arange(0, BLOCK)
        x = _bent(tl.load(logits + columns, columns < VOCABULARY, 0.0), SCALE, CAP)
        p = tl.exp(x - log_total)
        slope = factor if CAP is None else factor - x * x * (factor / (CAP * CAP))
        tl.store(logits + columns, tl.where(columns == target, p - 1, p) * slope, columns < VOCABULARY)
