"""Cross-entropy through the frozen head, a few rows of logits at a time, at supervised positions only.

    logits = h W^T          loss = logsumexp(logits) - logits[target]
    dh = (softmax(logits) - onehot(target)) W

The gradient is worked out with the loss and takes the place of its input, so no logits outlive their slice.
"""

from __future__ import annotations

import torch
from torch import Tensor

from strop.kernels.launch import Float, Pointer, kernel, launch, power_of_two, tl, tuned


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor, factor: float | None, slice_rows: int) -> Tensor:
    """fp32 [2]: the sum of the rows' losses, and how many rows have their target as the likeliest token.

    Given `factor`, `hidden` is overwritten with the gradient of that multiple of the sum.
    """
    scores = hidden.new_empty(len(hidden), 2, dtype=torch.float32)
    buffer = hidden.new_empty(slice_rows, len(head))  # one size, so that the allocator keeps one block for it
    for h, wanted, out in zip(*(x.split(slice_rows) for x in (hidden, targets, scores)), strict=True):
        logits = torch.mm(h, head.T, out=buffer[: len(h)])
        (_score if tuned() else _score_plain)(logits, wanted, out, factor or 0.0)
        if factor is not None:
            torch.mm(logits, head, out=h)
    return scores.sum(0)


def _score_plain(logits: Tensor, targets: Tensor, scores: Tensor, factor: float) -> None:
    at_target = torch.arange(len(logits), device=logits.device), targets
    log_p = logits.log_softmax(1, dtype=torch.float32)
    scores[:, 0] = -log_p[at_target]
    scores[:, 1] = log_p[at_target] >= log_p.amax(1)
    p = log_p.exp_()
    p[at_target] -= 1
    torch.mul(p, factor, out=logits)


def _score(logits: Tensor, targets: Tensor, scores: Tensor, factor: float) -> None:
    rows, vocabulary = logits.shape
    block = min(power_of_two(vocabulary), 16384)
    warps = max(block // 1024, 1)
    launch(_softmax, (rows,), logits, targets, scores, factor, VOCABULARY=vocabulary, BLOCK=block, num_warps=warps)


@kernel
def _softmax(
    logits: Pointer, targets: Pointer, scores: Pointer, factor: Float, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    target = tl.load(targets + row).to(tl.int32)
    of_target = tl.load(logits + target).to(tl.float32)
    top, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < VOCABULARY, float("-inf")).to(tl.float32)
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
        p = tl.exp(tl.load(logits + columns, columns < VOCABULARY).to(tl.float32) - log_total)
        tl.store(logits + columns, tl.where(columns == target, p - 1, p) * factor, columns < VOCABULARY)
