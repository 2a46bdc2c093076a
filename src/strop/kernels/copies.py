"""Copies between the GPU and pinned host memory, on a stream of their own, so that they run beside the kernels."""

from functools import cache

import torch
from torch import Tensor

_busy: set[torch.cuda.Stream] = set()  # a graph's capture may wait only for a stream that it gave work


def start_copy(source: Tensor, target: Tensor) -> Tensor:
    """After the kernels launched so far."""
    _stream().wait_stream(torch.cuda.current_stream())
    _busy.add(_stream())
    with torch.cuda.stream(_stream()):
        return target.copy_(source, non_blocking=True)


def wait_for_copies() -> None:
    """Kernels launched from now on start after them."""
    while _busy:
        torch.cuda.current_stream().wait_stream(_busy.pop())


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
