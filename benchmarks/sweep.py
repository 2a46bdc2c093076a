"""Train a job once for each point of a sweep, and record its held-out loss and the seconds of its steps.

    python benchmarks/sweep.py MODEL DATA --config benchmarks/muon.yaml --sweep lr=1e-3,2e-3 --out FILE

Unlike `strop compare`, it trains all in one process, after a few steps of each kind. So runs of a few seconds do not
mostly time what is done once. The runs themselves are deleted.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from script import main

import strop
from strop.benchmark import records
from strop.benchmark.arms import Sweep, arms
from strop.job import Job, Plan
from strop.job.settings import Settings, option
from strop.runtime.progress import say


@dataclass(frozen=True, kw_only=True)
class Asked(Settings):
    out: str = option(help="a JSON file for the record")


def trained(job: Job, plan: Plan) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return strop.train(job, Path(scratch, "run"), plan=plan)


def sweep(points: Sweep, asked: Asked, job: Job, plan: Plan) -> None:
    every, record = arms(job, plan, points), records.new_record("sweep")
    for arm in {(arm.job.optimizer, arm.job.weights): arm for arm in every}.values():
        trained(replace(arm.job, epochs=None, steps=3), arm.plan)
    for arm in every:
        summary = trained(arm.job, arm.plan)
        row = {key: summary[key] for key in ("steps", "tokens", "loss", "eval_loss")}
        row |= {"seconds": summary["seconds_by_part"]["steps"], "status": "ok", "error": None, "random_weights": False}
        record["card"] = {"name": summary["device"]}
        record["rows"].append(arm.described() | row)
        records.save(record, Path(asked.out))
        say(f"{arm.label}: held-out loss {row['eval_loss']:.4f} after {row['seconds']:.2f} s")


if __name__ == "__main__":
    main(sweep, {"points": Sweep, "record": Asked, "job": Job, "plan": Plan})
