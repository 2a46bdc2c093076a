"""Causal attention over one flat stream of documents.

    out[i] = sum over j of softmax(scale * q[i] . k[j]) v[j]          max(start[i], i - window + 1) <= j <= i

`start[i]` is where token i's document begins. Several query heads may share a key head.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from strop.kernels.flash import LARGEST_HEAD, flash_attention
from strop.kernels.strips import strip_attention

_NO_WINDOW = 2**30


@dataclass(frozen=True)
class Layout:
    """Where the documents lie, and which kernel attends within them."""

    starts: Tensor  # int32, for each token: its document's first token
    ends: Tensor  # and the one after its last
    kernel: str  # plain, triton or cudnn
    lengths: tuple[int, ...] = ()  # of the documents, all equal for cudnn; in a graph, triton goes without

    def by_cudnn(self, size: int, window: int | None) -> bool:
        """Whether cuDNN attends for heads of `size`: it has no windows."""
        return self.kernel == "cudnn" and (window or _NO_WINDOW) >= self.lengths[0] and size in (64, 128, 256)


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, window: int | None, scale: float) -> Tensor:
    """From [tokens, heads, size] each, to [tokens, heads * size]."""
    if layout.kernel == "plain":
        documents = zip(*(x.split(layout.lengths) for x in (q, k, v)), strict=True)
        return torch.cat([_attend_plain(q, k, v, window, scale) for q, k, v in documents])
    window = window or _NO_WINDOW
    if q.shape[2] > LARGEST_HEAD:
        return strip_attention(q, k, v, layout.starts, layout.lengths, window, scale)
    if layout.by_cudnn(q.shape[2], window):
        q, k, v = (x.unflatten(0, (len(layout.lengths), -1)).transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(2).flatten(0, 1)
    return flash_attention(q, k, v, layout.starts, layout.ends, window, scale)


def _attend_plain(q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float) -> Tensor:
    # Key heads are repeated here because PyTorch's linear-memory kernel for older cards does not share them.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    seen = None
    if window is not None and window < len(q):
        seen = q.new_ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - window)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    # cuDNN would build a plan for each new length, which takes far longer than the attention.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = scaled_dot_product_attention(q, k, v, seen, is_causal=seen is None, scale=scale)
    return out[0].transpose(0, 1).flatten(1)
