"""This machine's card, and how fast it multiplies and reads memory."""

from dataclasses import replace
from typing import Any

import torch

from strop.job import Job
from strop.kernels.attention import Layout
from strop.models.shape import Architecture
from strop.training.card import DTYPES, this_card
from strop.training.graphs import set_up_cudnn
from strop.training.rates import likely_rates
from strop.workflows.benchmark.limit import clock, sustained_rate


def untimed(job: Job, model: Architecture) -> dict[str, Any]:
    """This machine's `card`, and its likely `rates`: enough where real steps will be timed."""
    card, tokens = this_card(), min(job.seq_len, 2048)
    if card.capability == (9, 0) and job.dtype != "fp32":
        # The first process on a machine to use cuDNN on such heads takes seconds longer. The run will not be that one.
        like = torch.zeros(tokens, dtype=DTYPES[card.arithmetic(job.dtype)], device=card.device)
        set_up_cudnn(model, Layout(like.int(), like.int(), "cudnn", (tokens,)), like)
    return {"card": card, "rates": likely_rates(card)}


def timed(dtype: str) -> dict[str, Any]:
    """This machine's `card`, and its `rates` for a job's --dtype."""
    card = this_card()
    source, target = torch.ones(2, 2**27, dtype=torch.uint8, device=card.device)
    target.copy_(source)
    start, copies = clock(card.device), 100 if card.capability else 3
    for _ in range(copies):
        target.copy_(source)
    moved = 2 * copies * len(source) / (clock(card.device) - start)
    operations = sustained_rate(card.device, DTYPES[card.arithmetic(dtype)])
    return {"card": card, "rates": replace(likely_rates(card), operations=operations, bytes=moved)}
