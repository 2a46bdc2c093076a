"""What the arms of one command share: their models, the card, and the record that describes it all."""

import json
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import strop
from strop.corpus.prepare import prepare
from strop.corpus.progress import printable
from strop.job import UserError
from strop.job.source import read_json
from strop.models.adapters import targeted
from strop.models.checkpoint import Checkpoint, Tensors, find
from strop.models.families import architecture
from strop.training.card import DTYPES, this_card
from strop.workflows.benchmark import shapes
from strop.workflows.benchmark.arms import Arm
from strop.workflows.benchmark.limit import sustained_rate

FORMAT = 1
_LIBRARIES = ("torch", "triton", "transformers", "peft", "bitsandbytes", "liger_kernel", "unsloth")


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    random: bool = False
    widened: bool = False

    def described(self) -> dict[str, Any]:
        vocabulary = self.checkpoint.config["vocab_size"]
        return {"random_weights": self.random, "vocabulary": vocabulary, "vocabulary_widened": self.widened}


def models(arms: Sequence[Arm]) -> list[Model]:
    """Each arm's model, fetched, with its data tokenised. Mistakes show here, before any process starts."""
    found: dict[tuple[str, str | None], Model] = {}
    for arm in arms:
        job = arm.job
        if (job.model, job.tokenizer) not in found:
            found[job.model, job.tokenizer] = _model(arm)
        checkpoint = found[job.model, job.tokenizer].checkpoint
        shape = architecture(checkpoint.config, job.model)
        targeted(job.targets, shape.all_linears())
        if job.data != () and (largest := prepare(job).largest_id) >= shape.vocabulary:
            raise UserError(f"the data has token {largest}, which {job.model} lacks. Use the model's own tokenizer.")
    for model in found.values():
        if not model.random:
            Tensors(model.checkpoint.name)
    return [found[arm.job.model, arm.job.tokenizer] for arm in arms]


def _model(arm: Arm) -> Model:
    path = Path(arm.job.model).expanduser()
    if not path.is_file():
        return Model(find(arm.job.model))
    if arm.job.data != () and not arm.job.tokenizer:
        raise UserError(f"{arm.job.model} is a config, so it has no tokenizer to read DATA with. Give --tokenizer.")
    checkpoint = shapes.outline(arm.job)
    say(f"random weights for {path.name}: {checkpoint.name}")
    return Model(checkpoint, True, checkpoint.config["vocab_size"] != read_json(path)["vocab_size"])


def survey(models: Sequence[Model], take_card: Callable[[], None]) -> dict[str, Any]:
    """The task that goes first: writes any random weights, and measures the card."""
    take_card()
    card = this_card()
    for model in models:
        if model.random:
            shapes.fill(model.checkpoint, card.device)
    dtype = card.arithmetic("auto")
    rate = sustained_rate(card.device, DTYPES[dtype])
    facts = {"name": card.name, "free_bytes": card.memory, "cpu_cores": os.cpu_count()}
    return {"card": facts | {"sustained_dtype": dtype, "sustained_operations_per_second": rate}}


def new_record(kind: str) -> dict[str, Any]:
    versions = {"strop": strop.__version__, "python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return {"format": FORMAT, "kind": kind, "date": time.strftime("%Y-%m-%d"), "card": None, "versions": versions}


def save(record: dict[str, Any], path: Path) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{path.name}.unfinished")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(record, indent=1, allow_nan=False) + "\n")
        draft.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}. Give another --out.") from None


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
