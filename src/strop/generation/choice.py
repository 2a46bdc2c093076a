"""From logits to tokens, on the device: penalties, temperature, top-k, top-p and min-p, in transformers' order."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from strop.generation.request import Rule
from strop.kernels.launch import send
from strop.kernels.sampling import MIN_TEMPERATURE, draw, likeliest, token_logprobs

_MAX_LOGITS = 2**24  # that are worked on at a time, where top-k has not thinned them
_BLOCK = 128  # of logits, for top-k


class Chooser:
    """No call waits for the GPU, so a CUDA graph can hold it."""

    def __init__(self, rule: Rule, greedy: bool, slots: int, vocab_size: int, device: torch.device) -> None:
        """`greedy` says that every temperature will be 0."""
        self.rule, self.greedy = rule, greedy
        self._suppressed = torch.tensor([x for x in rule.suppressed if 0 <= x < vocab_size], device=device)
        penalised = rule.repetition_penalty != 1
        self._seen = torch.zeros(slots, vocab_size, dtype=torch.bool, device=device) if penalised else None

    def begin(self, slot: int, ids: Sequence[int]) -> None:
        """The sequence in this slot has these tokens so far."""
        if self._seen is not None:
            of_text = np.array([each for each in ids if each >= 0])
            self._seen[slot].zero_().index_fill_(0, send(of_text, self._seen.device), True)

    def __call__(self, logits: Tensor, slots: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token, and its log-probability. That is not finite if any logit is NaN or too large."""
        scores, penalty = logits, self.rule.repetition_penalty
        if self._seen is not None:
            scores = scores.float()
            scores = torch.where(scores < 0, scores * penalty, scores / penalty).where(self._seen[slots], scores)
        if len(self._suppressed):
            scores = scores.index_fill(1, self._suppressed, -torch.inf)
        if self.greedy:
            tokens = likeliest(scores)
        else:
            rows = len(scores) if self.rule.top_k else max(_MAX_LOGITS // scores.shape[1], 1)
            parts = zip(*(x.split(rows) for x in (scores, temperatures, uniforms)), strict=True)
            tokens = torch.cat([self._drawn(*part) for part in parts])
            if self.rule.top_k or self.rule.top_p < 1:  # which may drop the first of tied tokens
                tokens = tokens.where(temperatures > 0, likeliest(scores))
        if self._seen is not None:
            self._seen.view(-1).index_fill_(0, slots.long() * logits.shape[1] + tokens, True)
        return tokens, token_logprobs(logits, tokens, temperatures if self.rule.tempered else None)

    def _drawn(self, scores: Tensor, temperatures: Tensor, uniforms: Tensor) -> Tensor:
        rule, ids = self.rule, None
        if rule.top_k:
            scores, ids = top_k(scores, min(rule.top_k, scores.shape[1]))
        elif rule.top_p < 1:
            scores, ids = scores.sort(descending=True)
        if rule.top_p < 1 or rule.min_p:
            probs = (scores.float() / temperatures[:, None].clamp(min=MIN_TEMPERATURE)).softmax(1)
            if rule.top_p < 1:
                scores = scores.masked_fill(probs.cumsum(1) - probs >= rule.top_p, -torch.inf)
            if rule.min_p:
                scores = scores.masked_fill(probs < rule.min_p * probs.amax(1, keepdim=True), -torch.inf)
        if ids is None:
            return draw(scores, temperatures, uniforms)
        ids, order = ids.sort()  # in the order of the ids, which rounding cannot swap
        return ids.gather(1, draw(scores.gather(1, order), temperatures, uniforms)[:, None])[:, 0]


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)`, with one read of the scores: the best k lie in the k blocks whose maxima are highest."""
    rows, width = scores.shape
    if width % _BLOCK or width <= k * _BLOCK:
        return scores.topk(k)
    blocks = scores.unflatten(1, (-1, _BLOCK))
    best = blocks.amax(2).topk(k, sorted=False).indices
    values, places = blocks.gather(1, best[..., None].expand(rows, k, _BLOCK)).flatten(1).topk(k)
    return values, best.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK
