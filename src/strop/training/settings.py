"""The files that tell PEFT, transformers and strop itself what a run is."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import yaml

from strop.job import Job


def adapter_config(job: Job, base: str, adapted: Sequence[str], every: Sequence[str]) -> dict[str, Any]:
    """PEFT's description of the adapter. `adapted` and `every` are full names of the blocks' linear layers."""
    targets: list[str] = []
    for short in dict.fromkeys(name.rpartition(".")[2] for name in adapted):
        some, all_of_them = ([name for name in names if name.endswith(f".{short}")] for names in (adapted, every))
        targets += [short] if some == all_of_them else some
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": job.rank,
        "lora_alpha": int(job.lora_alpha) if job.lora_alpha.is_integer() else job.lora_alpha,
        "lora_dropout": job.dropout,
        "target_modules": targets,
        "bias": "none",
        "inference_mode": True,
    }


def job_yaml(job: Job) -> str:
    """What `--config` reads back as the same job, from any working directory."""
    options, notes = {}, ""
    for name, value in options_of(job).items():
        if name in ("data", "eval_data"):
            if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
                notes += f"# {name} was given as rows from Python. To repeat the run, give it again.\n"
                continue
            value = [_absolute(each) for each in value]
        elif name in ("model", "tokenizer", "template") and value and (name, value) not in _BUILT_IN:
            value = _absolute(value)
        if value not in (None, []):
            options[name] = value
    return notes + yaml.safe_dump(options, sort_keys=False, default_flow_style=None, allow_unicode=True, width=2**20)


_BUILT_IN = (("template", "alpaca"), ("template", "model"))


def options_of(job: Job) -> dict[str, Any]:
    """The job's fields, with lists for tuples. Unlike `asdict`, it leaves rows uncopied."""
    values = {field.name: getattr(job, field.name) for field in fields(job)}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _absolute(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name
