"""The speed that no trainer can pass: the operations that a step needs, over the rate that the GPU sustains."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from strop.corpus.example import Example, TokenSequence, sequences_of, supervised_tokens, total_tokens
from strop.corpus.forest import merged
from strop.job import Job
from strop.job.objectives import ONLINE
from strop.models.architecture import Architecture
from strop.models.bitlm.architecture import BitArchitecture
from strop.models.peft.targets import trainable
from strop.objectives.objective import Scores
from strop.objectives.registry import objective_of
from strop.planning.speed import computed_positions, matmul_operations, mixing_operations, suits_fp8_head, tail_share
from strop.planning.vision import tower_operations, trains_tower


def needed_operations(job: Job, model: Architecture, batch: Sequence[Example]) -> int:
    """Forward and backward, of the distinct tokens that a loss depends on: matmuls, and attention at thrice forward.

    A preference loss adds forward passes: of an adapter's reference, and for KTO's statistic. So does sampling.
    A vision tower counts as in a first epoch.
    """
    per_token, per_target = matmul_operations(job, model, fp8_gain=2, fp8_head=suits_fp8_head(job))
    if isinstance(model, BitArchitecture):  # its forward matmuls are in 8 bits, and its attention may skip most keys
        return total_tokens(batch) * per_token * 5 // 6 + supervised_tokens(batch) * per_target
    total = _operations(model, sequences_of(batch), per_token, per_target, 3)
    if model.vision and any(each.images for each in sequences_of(batch)):
        total += sum(tower_operations(model, sequences_of(batch))) * (2 if trains_tower(job, model) else 1)
    asked = _Asked()
    if job.objective in ONLINE:
        asked.of_policy.append(sequences_of(batch))
        asked.of_reference += asked.of_policy if job.objective_options.beta else []
    else:
        objective_of(job)(batch, cast(Scores, asked))
    adapters = trainable(job, model, active=True) if job.method != "full" else 0
    passes = 2 if job.method != "full" else 3  # of each matmul of the base weights, in training
    base, head = (per_token - 6 * adapters) // passes, per_target // passes
    total += sum(_operations(model, each, base + 2 * adapters, head, 1) for each in asked.of_policy)
    if job.method != "full":  # a whole model's reference is computed before the first step
        total += sum(_operations(model, each, base, head, 1) for each in asked.of_reference)
    return total


def _operations(
    model: Architecture, sequences: Sequence[TokenSequence], per_token: int, per_target: int, mixing_passes: int
) -> int:
    positions, needed, targets = computed_positions(merged(sequences))
    first, tail = model.last_kv_layer, 0 if model.lacking else tail_share(model)
    mixing = sum(mixing_operations(x.mixer, positions if at < first else needed) for at, x in enumerate(model.blocks))
    tokens = len(positions) - tail * (len(positions) - len(needed))
    return round(tokens * per_token) + targets * per_target + mixing_passes * mixing


class _Asked:
    """Notes which sequences an objective wants scored."""

    def __init__(self) -> None:
        self.of_policy: list[Sequence[TokenSequence]] = []
        self.of_reference: list[Sequence[TokenSequence]] = []

    def policy(self, sequences: Sequence[TokenSequence]) -> Tensor:
        self.of_policy.append(sequences)
        return torch.zeros(len(sequences))

    def reference(self, sequences: Sequence[TokenSequence]) -> Tensor:
        self.of_reference.append(sequences)
        return torch.zeros(len(sequences))
