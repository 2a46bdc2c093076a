"""Predict the memory and speed of jobs that `strop plan` was not fitted to, and then measure them.

    python benchmarks/predictions.py CONFIGS --gpu h100 --out FILE

CONFIGS is a folder with the configs that JOBS names. Every prediction is in the record before the first job runs, and
each job then runs on its predicted plan, pinned, so that running out of memory shows. The same command goes on with the
jobs that are missing, and keeps the predictions that it made.
"""

import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from script import main
from warm import fill_caches

import strop
from strop.job import Job, Plan, UserError
from strop.job.planning import Gpu
from strop.job.settings import Settings, option
from strop.job.source import read_json
from strop.training.progress import say
from strop.workflows.benchmark import groundwork, records
from strop.workflows.benchmark.arms import Arm, Sweep, Timing, arms
from strop.workflows.benchmark.processes import run_all
from strop.workflows.benchmark.timing import time_arm

# Shapes of the two families of which no other benchmark has one.
OWN = {
    "qwen2_28_layers": {
        "model_type": "qwen2", "vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960,
        "num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
    },
    "mistral_8_layers": {
        "model_type": "mistral", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8, "sliding_window": 4096,
    },
}  # fmt: skip
# By model: the weights, rows x length, the budget in GiB, and any other options.
JOBS = {
    "tinyllama_1_1b": ["bf16 16x512 8 rank=8", "nf4 8x1024 8 rank=64", "nf4 24x1024 8 targets=attn", "nf4 4x2048 24"],
    "qwen2_28_layers": ["bf16 32x512 80", "bf16 6x1024 8", "nf4 4x2048 16", "nf4 1x16384 24", "bf16 1x32768 16"],
    "mistral_8_layers": ["bf16 2x8192 24", "figquant 8x1024 8", "nf4 1x32768 16", "bf16 4x2048 80 dropout=0.1"],
    "qwen3_0_6b": ["bf16 8x512 8", "bf16 1x12288 8", "bf16 1x32768 24", "bf16 8x1024 16 method=full"],
    "qwen3_1_7b": ["nf4 8x1024 16", "bf16 1x16384 80"],
    "qwen3_8b": ["bf16 4x1024 24", "nf4 3x1024 8", "nf4 1x8192 16", "bf16 4x2048 80", "nf4 1x16384 24"],
    "qwen35_4b": ["bf16 2x2048 24", "nf4 2x1536 8", "nf4 1x8192 16", "bf16 1x16384 80", "nf4 1x32768 24"],
    "gemma4_e2b": ["bf16 8x1024 80", "nf4 2x2048 8", "bf16 1x8192 24", "nf4 24x512 16", "nf4 1x32768 24"],
}
MEASURED = ("status", "error", "peak_bytes", "tokens_per_second", "step_seconds", "card_seconds")


@dataclass(frozen=True, kw_only=True)
class Asked(Settings):
    configs: str = option(help="a folder of model configs, each as NAME.json")
    out: str = option(help="a JSON file for the record")
    gpu: Gpu | None = option(None, help="the data sheet to predict from (default: this machine's rates, timed)")
    measure: bool = option(True, help="run the jobs too")


def listed(jobs: Mapping[str, Sequence[str]], configs: Path, scratch: Path) -> list[Arm]:
    found = []
    for model, lines in jobs.items():
        config = OWN.get(model) or read_json(configs / f"{model}.json")
        (path := scratch / f"{model}.json").write_text(json.dumps(config))
        for line in lines:
            weights, shape, memory, *others = line.split()
            rows, length = shape.split("x")
            job = Job(str(path), weights=weights, batch=rows, seq_len=length)
            (arm,) = arms(job, Plan(memory=f"{memory}GiB"), Sweep(engine=":".join(["strop", *others])))
            found.append(replace(arm, label=" ".join([model, weights, shape, f"{memory}GiB", *others])))
    return found


def predicted(arm: Arm, gpu: Gpu | None) -> dict[str, Any]:
    result = strop.plan(arm.job, plan=arm.plan, gpu=[gpu] if gpu else [])
    kept = {key: result[key] for key in ("fits", "plan", "peak_bytes", "tokens_per_second", "basis")}
    return arm.described() | {"random_weights": True, "predicted": kept, "status": "waiting", "error": None}


def timing(arm: Arm, tokens_per_second: float) -> Timing:
    """About a second of steps, after one that is not timed."""
    return Timing(untimed=1, timed=min(math.ceil(tokens_per_second / (arm.job.batch * arm.job.seq_len)), 9))


def predictions(asked: Asked, jobs: Mapping[str, Sequence[str]] = JOBS) -> None:
    out = Path(asked.out)
    record = read_json(out) if out.exists() else records.new_record("predictions")
    if record.get("kind") != "predictions":
        raise UserError(f"{out} exists, and is no record of predictions. Give --out a new file.")
    with tempfile.TemporaryDirectory() as scratch:
        every, known = listed(jobs, Path(asked.configs), Path(scratch)), {row["label"]: row for row in record["rows"]}
        record["rows"] = [known.get(arm.label) or predicted(arm, asked.gpu) for arm in every]
        records.save(record, out)
        left = [
            (replace(arm, plan=Plan(**row["predicted"]["plan"])), row)
            for arm, row in zip(every, record["rows"], strict=True)
            if row["predicted"]["fits"] and row["status"] in ("waiting", "error")
        ]
        say(f"{len(left)} of {len(every)} jobs to measure")
        if not (left and asked.measure):
            return
        fill_caches([arm for arm, _ in left])
        models = groundwork.models([arm for arm, _ in left])
        tasks = [
            partial(time_arm, arm, model.checkpoint, timing(arm, row["predicted"]["tokens_per_second"]))
            for (arm, row), model in zip(left, models, strict=True)
        ]
        with closing(run_all(groundwork.survey(models), tasks, 120)) as results:
            for index, result in results:
                if index is None:
                    record["card"] = result.get("card")
                    continue
                (row := left[index][1]).update({key: result.get(key) for key in MEASURED})
                records.save(record, out)
                ratios = (f"{key} {row['predicted'][key] / row[key]:.2f}" for key in MEASURED[2:4])
                say(f"{row['label']}: {row['error'] or 'predicted over measured: ' + ', '.join(ratios)}")


if __name__ == "__main__":
    main(predictions, {"record": Asked}, ["configs"])
