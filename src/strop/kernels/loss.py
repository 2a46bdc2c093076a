"""Cross-entropy through the head, a few rows of logits at a time, at supervised positions only.

    logits = cap * tanh(scale * (h W^T + bias) / cap)          loss = logsumexp(logits) - logits[target]
    dh = (softmax(logits) - onehot(target)) * scale * (1 - (logits / cap)^2) W

Most models have no bias, scale or cap. The gradient is worked out with the loss and takes the place of its input,
so no logits outlive their slice.

The Triton form reads a row once. It leaves exp(logits - shift) in their place, for a shift that it raises only if a
value would grow too large, and the division by their sum waits until after the matmul. fp16 has no range for that.

The matmul for dh may be in FP8, which has little range too. So it takes all terms but the target's, scaled by the
largest of them, and finding that takes a second read. The logits stay in 16 bits: on trained models, FP8 would move a
log-probability by 0.1 to 0.25.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from strop.kernels import fp8_matmul
from strop.kernels.fp8_rows import FP8, FP8_MAX, Fp8Rows, to_fp8, triton_writes_fp8
from strop.kernels.jit import Float, Int, Pointer, Tile, kernel, tl
from strop.kernels.launch import launch, next_power_of_2, use_triton
from strop.kernels.trainable import add_matmul

_BLOCK, _PER_WARP = 2048, 512
_FP8_BLOCK = 8192


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None
    # Where the head is trained: the fp32 sums that its gradients are added to.
    gradient: Tensor | None = None
    bias_gradient: Tensor | None = None
    trained_ids: Tensor | None = None  # if `gradient` is that of only these tokens' rows
    fp8: Fp8Rows | None = None  # the weight's transpose, if the backward matmul is in FP8

    def add_gradient(self, d_logits: Tensor, hidden: Tensor) -> None:
        """`d_logits` may be those of only the first tokens."""
        assert self.gradient is not None
        d_logits = d_logits if self.trained_ids is None else d_logits[:, self.trained_ids]
        add_matmul(self.gradient[: d_logits.shape[1]], d_logits.T, hidden)

    def logits(self, hidden: Tensor, size: int | None = None) -> Tensor:
        """In fp32; of the first `size` tokens."""
        bias = None if self.bias is None else self.bias[:size]
        logits = torch.nn.functional.linear(hidden, self.weight[:size], bias).float().mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def in_fp8(self) -> Head:
        return replace(self, fp8=fp8_matmul.transposed(self.weight, to_fp8(self.weight, padding=0).scales))

    def at_temperature(self, temperature: float) -> Head:
        """With its logits divided by that."""
        return replace(self, scale=self.scale / temperature, cap=self.cap and self.cap / temperature)


def head_loss(
    hidden: Tensor, head: Head, targets: Tensor, slice_rows: int, factor: float | None = None,
    coefficients: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """For each row, in fp32: its target's log-probability, and whether that is the likeliest token.

    Given `factor`, `hidden` is overwritten with the gradient of factor * sum(coefficients * cross-entropy).
    """
    scores = hidden.new_empty(len(hidden), 2, dtype=torch.float32)
    buffer = hidden.new_empty(slice_rows, len(head.weight))  # one size, so that the allocator keeps one block for it
    rounded = torch.empty_like(buffer, dtype=FP8) if head.fp8 else buffer
    for rows in (slice(start, start + slice_rows) for start in range(0, len(hidden), slice_rows)):
        h, score = hidden[rows], _score if use_triton() else _score_plain
        logits, others = torch.mm(h, head.weight.T, out=buffer[: len(h)]), rounded[: len(h)]
        if head.fp8:
            score = partial(_score_fp8 if triton_writes_fp8() else _score_fp8_plain, others)
        if head.bias is not None:
            logits += head.bias
        row_scale = score(logits, head, targets[rows], scores[rows], (factor or 0.0) * head.scale)
        if factor is None:
            continue
        if coefficients is not None:
            row_scale *= coefficients[rows, None]
        if head.gradient is not None:
            head.add_gradient(logits, h.mul_(row_scale))
        if head.bias_gradient is not None:
            head.bias_gradient.add_((logits * row_scale).sum(0))
        if head.fp8:
            fp8_matmul.matmul(Fp8Rows(others, row_scale / FP8_MAX), head.fp8, h.dtype, out=h, fast=False)
            h.addcmul_(head.weight[targets[rows]], logits.gather(1, targets[rows, None]) * row_scale)
        else:
            torch.mm(logits, head.weight, out=h).mul_(row_scale)
    return scores[:, 0], scores[:, 1]


def kl_divergence(true: Tensor, got: Tensor) -> Tensor:
    """KL(true, got) of each row, in nats, from log-probabilities."""
    return torch.nn.functional.kl_div(got, true, reduction="none", log_target=True).sum(1)


def _capped_plain(logits: Tensor, head: Head) -> Tensor:
    x = logits if head.scale == 1 else logits.float() * head.scale
    return torch.tanh(x.float() / head.cap) * head.cap if head.cap else x


def _score_plain(logits: Tensor, head: Head, targets: Tensor, scores: Tensor, factor: float) -> Tensor:
    """Fill `scores`, and overwrite the logits with their gradient but for a factor on each row, which it gives."""
    at_target = torch.arange(len(logits), device=logits.device), targets
    x = _capped_plain(logits, head)
    log_p = x.log_softmax(1, dtype=torch.float32)
    scores[:, 0], scores[:, 1] = log_p[at_target], x.argmax(1) == targets
    p = log_p.exp_()
    p[at_target] -= 1
    torch.mul(p * (1 - (x / head.cap).square()) if head.cap else p, factor, out=logits)
    return scores.new_ones(len(scores), 1)


def _score(logits: Tensor, head: Head, targets: Tensor, scores: Tensor, factor: float) -> Tensor:
    (rows, vocabulary), row_scale = logits.shape, scores.new_empty(len(scores), 1)
    block = min(next_power_of_2(vocabulary), _BLOCK)
    launch(
        _softmax, (rows,), logits, targets, scores, row_scale, factor, SCALE=head.scale, CAP=head.cap,
        FP16=logits.dtype == torch.float16, VOCABULARY=vocabulary, BLOCK=block, num_warps=max(block // _PER_WARP, 1),
    )  # fmt: skip
    return row_scale


def _score_fp8_plain(
    others: Tensor, logits: Tensor, head: Head, targets: Tensor, scores: Tensor, factor: float
) -> Tensor:
    """As `_score_plain`. It also fills `others` with FP8_MAX times that gradient, but zero at the targets."""
    gradient = logits.to(torch.float32, copy=True)
    largest = _capped_plain(gradient, head).softmax(1).scatter_(1, targets[:, None], 0).amax(1, keepdim=True)
    _score_plain(gradient, head, targets, scores, 1.0)
    logits.copy_(gradient.div_(largest.clamp(min=1e-30)))
    others.copy_(gradient.scatter_(1, targets[:, None], 0).mul_(FP8_MAX).clamp_(max=FP8_MAX))
    return largest * factor


def _score_fp8(others: Tensor, logits: Tensor, head: Head, targets: Tensor, scores: Tensor, factor: float) -> Tensor:
    (rows, vocabulary), row_scale = logits.shape, scores.new_empty(len(scores), 1)
    launch(
        _softmax_fp8, (rows,), logits, others, targets, scores, row_scale, factor, SCALE=head.scale, CAP=head.cap,
        WHOLE=head.gradient is not None, VOCABULARY=vocabulary, BLOCK=min(next_power_of_2(vocabulary), _FP8_BLOCK),
        num_warps=8 if head.gradient is None else 32,
    )  # fmt: skip
    return row_scale


@kernel
def _capped(raw: Tile, SCALE: tl.constexpr, CAP: tl.constexpr) -> Tile:
    x = raw.to(tl.float32)
    return x * SCALE if CAP is None else CAP - 2 * CAP / (1 + tl.exp(x * (2 * SCALE / CAP)))


@kernel
def _cap_slope(x: Tile, CAP: tl.constexpr) -> Tile:
    return 1.0 if CAP is None else 1 - x * x * (1 / (CAP * CAP))


@kernel
def _multiply(values: Pointer, count: Int, factor: Tile, BLOCK: tl.constexpr) -> None:
    tl.debug_barrier()
    for start in range(0, count, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tl.store(values + columns, tl.load(values + columns, columns < count).to(tl.float32) * factor, columns < count)


@kernel
def _softmax(
    logits: Pointer, targets: Pointer, scores: Pointer, row_scales: Pointer, factor: Float,
    SCALE: tl.constexpr, CAP: tl.constexpr, FP16: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    target = tl.load(targets + row).to(tl.int32)
    of_target = _capped(tl.load(logits + target), SCALE, CAP)
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    shift, row_max, totals = of_target, of_target, tl.zeros([BLOCK], tl.float32)
    first_equal = target  # of equal logits the first is the likeliest, as for argmax
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = _capped(tl.load(logits + columns, columns < VOCABULARY, 0.0), SCALE, CAP)
        block_max = tl.max(tl.where(columns < VOCABULARY, x, float("-inf")))
        if block_max == of_target:
            first_equal = tl.minimum(first_equal, tl.min(tl.where(x == of_target, columns, VOCABULARY)))
        row_max = tl.maximum(row_max, block_max)
        if row_max > shift + (8 if FP16 else 30):
            _multiply(logits, start, tl.exp(shift - row_max), BLOCK)
            shift, totals = row_max, totals * tl.exp(shift - row_max)
        e = tl.where(columns < VOCABULARY, tl.exp(x - shift), 0.0)
        totals += e
        tl.store(logits + columns, e * _cap_slope(x, CAP), columns < VOCABULARY)
    total = tl.sum(totals)
    tl.store(scores + 2 * row, of_target - shift - tl.log(total))
    tl.store(scores + 2 * row + 1, ((of_target >= row_max) & (first_equal == target)).to(tl.float32))
    row_scale, at_target = factor / total, (tl.exp(of_target - shift) - total) * _cap_slope(of_target, CAP)
    if FP16:
        _multiply(logits, VOCABULARY, row_scale, BLOCK)
        at_target *= row_scale
    tl.debug_barrier()
    tl.store(logits + target, at_target)
    tl.store(row_scales + row, 1.0 if FP16 else row_scale)


@kernel
def _softmax_fp8(
    logits: Pointer, others: Pointer, targets: Pointer, scores: Pointer, row_scales: Pointer, factor: Float,
    SCALE: tl.constexpr, CAP: tl.constexpr, WHOLE: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Unless the `WHOLE` gradient is needed in 16 bits too, only the target's logit is overwritten."""
    row = tl.program_id(0).to(tl.int64)
    logits, others = logits + row * VOCABULARY, others + row * VOCABULARY
    target = tl.load(targets + row).to(tl.int32)
    raw_target, maxima = tl.load(logits + target).to(tl.float32), tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        raw = tl.load(logits + columns, columns < VOCABULARY, float("-inf")).to(tl.float32)
        maxima = tl.maximum(maxima, tl.where(columns == target, float("-inf"), raw))
    of_target, shift = _capped(raw_target, SCALE, CAP), _capped(tl.max(maxima), SCALE, CAP)
    totals, tied = tl.zeros([BLOCK], tl.float32), 0
    # The last are read first, since they are the likeliest to be in L2 still.
    for index in range(1, tl.cdiv(VOCABULARY, BLOCK) + 1):
        columns = (tl.cdiv(VOCABULARY, BLOCK) - index) * BLOCK + tl.arange(0, BLOCK)
        x = _capped(tl.load(logits + columns, columns < VOCABULARY, 0.0, eviction_policy="evict_first"), SCALE, CAP)
        e = tl.where((columns < VOCABULARY) & (columns != target), tl.exp(x - shift), 0.0)
        totals += e
        if shift == of_target:  # of equal logits the first is the likeliest, as for argmax
            tied |= tl.max(((x == of_target) & (columns < target)).to(tl.int32))
        e *= _cap_slope(x, CAP)
        tl.store(others + columns, e * 448.0, columns < VOCABULARY, eviction_policy="evict_first")
        if WHOLE:
            tl.store(logits + columns, e, columns < VOCABULARY, eviction_policy="evict_first")
    total, top = tl.sum(totals), tl.maximum(shift, of_target)
    log_sum = top + tl.log(total * tl.exp(shift - top) + tl.exp(of_target - top))
    tl.store(scores + 2 * row, of_target - log_sum)
    tl.store(scores + 2 * row + 1, ((of_target >= shift) & (tied == 0)).to(tl.float32))
    tl.store(row_scales + row, factor * tl.exp(shift - log_sum))
    tl.debug_barrier()
    tl.store(logits + target, -total * _cap_slope(of_target, CAP))
