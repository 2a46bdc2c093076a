"""What the arms of one command share: their models, and the card's measure."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from strop.corpus.prepare import Prepared, prepare
from strop.job import UserError
from strop.models.adapters import targeted
from strop.models.checkpoint import Checkpoint, Tensors, find
from strop.models.families import architecture
from strop.training.card import DTYPES, this_card
from strop.training.progress import say
from strop.workflows.benchmark import shapes
from strop.workflows.benchmark.arms import Arm
from strop.workflows.benchmark.limit import sustained_rate
from strop.workflows.benchmark.processes import Task


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    unwritten: bool = False  # its random weights may be still to write
    data: Prepared | None = None

    def described(self) -> dict[str, Any]:
        return shapes.described(self.checkpoint)


def models(arms: Sequence[Arm]) -> list[Model]:
    """Each arm's model, fetched, with its data tokenised. Mistakes show here, before any process starts."""
    found: dict[tuple[str, str | None], Model] = {}
    result = []
    for arm in arms:
        job = arm.job
        if (job.model, job.tokenizer) not in found:
            found[job.model, job.tokenizer] = _model(arm)
        model = found[job.model, job.tokenizer]
        shape = architecture(model.checkpoint.config, job.model)
        targeted(job.targets, shape.all_linears())
        data = prepare(job) if job.data != () else None
        if data and (largest := data.largest_id) >= shape.vocabulary:
            raise UserError(f"the data has token {largest}, which {job.model} lacks. Use the model's own tokenizer.")
        result.append(replace(model, data=data))
    for model in found.values():
        if not model.unwritten:
            Tensors(model.checkpoint.name)
    return result


def _model(arm: Arm) -> Model:
    path = Path(arm.job.model).expanduser()
    if not path.is_file():
        return Model(find(arm.job.model))
    if arm.job.data != () and not arm.job.tokenizer:
        raise UserError(f"{arm.job.model} is a config, so it has no tokenizer to read DATA with. Give --tokenizer.")
    checkpoint = shapes.outline(arm.job)
    say(f"random weights for {path.name}: {checkpoint.name}")
    return Model(checkpoint, unwritten=True)


def survey(models: Sequence[Model]) -> Task:
    """The task that goes first: writes any random weights, and measures the card."""
    return partial(_survey, [model.checkpoint for model in models if model.unwritten])


def _survey(random: Sequence[Checkpoint], take_card: Callable[[], None]) -> dict[str, Any]:
    take_card()
    card = this_card()
    for checkpoint in random:
        shapes.fill(checkpoint, card.device)
    dtype = card.arithmetic("auto")
    rate = sustained_rate(card.device, DTYPES[dtype])
    facts = {"name": card.name, "free_bytes": card.memory, "cpu_cores": os.cpu_count()}
    return {"card": facts | {"sustained_dtype": dtype, "sustained_operations_per_second": rate}}
