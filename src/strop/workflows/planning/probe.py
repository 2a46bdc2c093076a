"""This machine's card, and how fast it multiplies and reads memory."""

from dataclasses import replace
from typing import Any

import torch

from strop.training.card import DTYPES, this_card
from strop.training.rates import likely_rates
from strop.workflows.benchmark.limit import clock, sustained_rate


def untimed() -> dict[str, Any]:
    """This machine's `card`, and its likely `rates`: enough where real steps will be timed."""
    card = this_card()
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
