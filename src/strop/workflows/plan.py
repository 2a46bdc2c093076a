"""Whether a job fits, how long it takes and what it costs, from the model's config alone."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from strop.corpus.document import Document
from strop.corpus.order import most_step_tokens, step_count, step_examples
from strop.corpus.prepare import check, prepare
from strop.job import Job, Plan, RunError, UserError
from strop.job.planning import Planning
from strop.job.source import read_json
from strop.models.adapters import trainable_parameters
from strop.models.checkpoint import Checkpoint, find
from strop.models.families import architecture
from strop.models.shape import Architecture
from strop.training import planner, start
from strop.training.card import CONTEXT_BYTES, Card, this_card
from strop.training.memory import estimate
from strop.workflows.bench import bench
from strop.workflows.planning import cards
from strop.workflows.planning.speed import step_seconds

log = logging.getLogger("strop")
_DERIVED = Plan()
_SAMPLED_STEPS = 16


@dataclass(frozen=True)
class _Work:
    steps: list[list[Document]]  # a sample of them
    most_tokens: int
    tokens: float | None  # in all


def plan(job: Job, *, plan: Plan = _DERIVED, **options: Any) -> dict[str, Any]:
    """The prediction for the first card, with those for all in `rows`. `options` are the command's flags."""
    asked, path = Planning(**options), Path(job.model).expanduser()
    if job.data != ():
        check(job)
    elif asked.price is not None and not (asked.tokens or job.steps):
        raise UserError("--price needs an amount of work to put a cost on. Add DATA, --steps or --tokens.")
    base = Checkpoint(job.model, read_json(path)) if path.is_file() else find(job.model)
    model = architecture(base.config, base.name)
    linears = list(model.all_linears())
    if base.adapter:
        job = start.adopted(job, base.adapter, linears, ())
    job = replace(job, weights=base.held_as(job.weights))
    if job.seq_len > model.context:
        log.warning(f"--seq-len {job.seq_len} is more than the {model.context:,} tokens that the model was made for.")
    counts = {"parameters": model.parameters, "trainable_parameters": trainable_parameters(job, linears)}

    work = _work(job)
    rows = [_predict(job, plan, model, work, *cards.from_sheet(name)) for name in asked.gpu]
    if not rows:
        card = this_card()
        rows = [
            _predict(job, plan, model, work, card, cards.timed(card, card.arithmetic(job.dtype))) | {"basis": "rates"}
        ]
    if asked.measure and rows[0]["fits"]:
        rows[0] |= _measured(job, plan)
    tokens = asked.tokens or work.tokens
    for row in rows:
        seconds = tokens / row["tokens_per_second"] + row["start_seconds"] if tokens and row["fits"] else None
        row |= {
            "seconds": seconds,
            "cost": seconds * asked.price / 3600 if seconds and asked.price is not None else None,
        }
    return counts | {"tokens": tokens} | rows[0] | {"rows": rows}


def _work(job: Job) -> _Work:
    if job.data == ():
        row = Document(np.zeros(job.seq_len, np.int32), np.ones(job.seq_len, bool))
        return _Work([[row] * job.batch], job.batch * job.seq_len, job.steps and job.steps * job.batch * job.seq_len)
    examples = prepare(job).train
    count, steps = len(examples), step_count(job, len(examples))
    numbers = range(1, min(steps, _SAMPLED_STEPS) + 1)
    sample = [examples.documents(step_examples(count, job.batch, job.seed, number)) for number in numbers]
    epochs = steps / -(-count // job.batch)
    return _Work(
        sample, most_step_tokens(examples.lengths, job.batch, job.seed, steps), round(epochs * examples.lengths.sum())
    )


def _predict(job: Job, plan: Plan, model: Architecture, work: _Work, card: Card, rates: cards.Rates) -> dict[str, Any]:
    job = replace(job, dtype=card.arithmetic(job.dtype))  # type: ignore[arg-type]
    routes, fits = planner.choose(job, plan, model, card, work.most_tokens)
    parts = estimate(job, model, routes[0], work.most_tokens)
    seconds = sum(step_seconds(job, model, routes[0], card, rates, step) for step in work.steps)
    return {
        "card": card.name,
        "basis": "data sheet",
        "fits": fits,
        "cures": [] if fits else planner.cures(job, plan, model, card, work.most_tokens),
        "dtype": job.dtype,
        "plan": asdict(routes[0].plan(plan.memory)),
        "available_bytes": planner.budget(plan, card),
        "bytes_by_part": parts,
        "peak_bytes": sum(parts.values()) - CONTEXT_BYTES,  # the allocator's, as train and bench report it
        "tokens_per_second": sum(len(each) for step in work.steps for each in step) / seconds if fits else None,
        "start_seconds": 0.0,
    }


def _measured(job: Job, plan: Plan) -> dict[str, Any]:
    (row,) = bench(job, plan=plan)["rows"]
    if row["error"]:
        raise RunError(f"The steps could not be timed: {row['error']}")
    start_seconds = row["import_seconds"] + row["load_seconds"] + row["first_step_seconds"]
    found = {key: row[key] for key in ("plan", "peak_bytes", "tokens_per_second")}
    return found | {"basis": "steps", "start_seconds": start_seconds}
