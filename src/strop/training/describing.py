"""What a run says of itself: its opening lines, the files that describe it, and its summary."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from strop.corpus.prepare import Prepared
from strop.images.processor import processor_of
from strop.job import Job
from strop.job.settings import as_flags
from strop.models.backend import Backend
from strop.models.checkpoint import Checkpoint
from strop.models.peft.lora import Adapters
from strop.models.peft.targets import short_names
from strop.runs import checkpoints
from strop.runs.checkpoints import TrainState
from strop.runs.description import adapter_config, job_yaml, model_config
from strop.runs.folder import (
    ADAPTER_CONFIG,
    CARD,
    CONFIG,
    FORMAT,
    GENERATION,
    JOB,
    PROCESSORS,
    RECORD,
    copy_descriptions,
    described_by,
    has_saved,
    write,
)
from strop.runs.modelcard import model_card
from strop.runtime.hardware import peak_bytes
from strop.runtime.progress import counted, size
from strop.training.trainer import Trainer


def opening_lines(trainer: Trainer, steps: int) -> list[str]:
    job, trained, backend = trainer.job, trainer.model.parameters, trainer.backend
    base, model = backend.checkpoint, backend.architecture
    held, origin = base.held_as(job.stored_weights), f", from the adapter {job.model}" if base.adapter else ""
    if base.bare:
        origin = ", from random weights"
    what = [f"trainable: all {trained.count:,} parameters" + (", multiplied in FP8" if job.weights == "fp8" else "")]
    if isinstance(trained, Adapters):
        names, total = trained.by_projection, model.parameters + trained.count
        what = [
            f"adapted: {len(names)} modules ({', '.join(short_names(names))}), rank {job.rank}",
            f"trainable: {trained.count:,} of {total:,} parameters ({trained.count / total:.2%})",
        ]
    return [
        f"model: {base.name}, {backend.description}{origin}",
        *what,
        f"weights: {size(trainer.model.network.weight_bytes)} in {job.dtype if held == 'bf16' else held}",
        f"plan: {counted(steps, 'step')} in {job.dtype} on {_gpus(trainer)}, with {as_flags(asdict(trainer.plan))}",
    ]


def _gpus(trainer: Trainer) -> str:
    return f"{trainer.group.size} x {trainer.hardware.name}" if trainer.group.size > 1 else trainer.hardware.name


def write_descriptions(job: Job, backend: Backend, data: Prepared, facts: dict[str, Any], folder: Path) -> None:
    base = backend.checkpoint
    if not has_saved(folder):
        for path in described_by(folder):  # of a try that got nowhere
            path.unlink(missing_ok=True)
        write(folder / RECORD, facts)
    if data.tokenizer:
        copy_descriptions(data.tokenizer, folder)
    if job.method != "full":
        write(folder / ADAPTER_CONFIG, adapter_config(job, backend, facts["job"]["targets"]))
    else:
        write(folder / CONFIG, model_config(base.embedding_changes.config(base.config), job.dtype))
    for name, content in _processor_files(job, base, data).items():
        write(folder / name, content)
    write(folder / GENERATION, {"eos_token_id": list(data.stop_ids) or None})
    write(folder / JOB, job_yaml(job))
    write(folder / CARD, model_card(backend, facts["job"], None))


def _processor_files(job: Job, base: Checkpoint, data: Prepared) -> Mapping[str, bytes | Path]:
    """With the job's --image-tokens, or that of the run that it goes on from, so that inference scales images alike."""
    if data.has_images and data.tokenizer:
        return processor_of(data.tokenizer.parent).files()
    source = base.files([PROCESSORS]) if job.method == "full" and not base.bare else base.adapter
    return {path.name: path for path in source.glob(PROCESSORS)} if source else {}


def summary_of(trainer: Trainer, state: TrainState, folder: Path) -> dict[str, Any]:
    before, tower = state.held_out.get("0"), trainer.model.tower
    return {
        "format": FORMAT,
        "objective": trainer.job.objective,
        "steps": trainer.steps,
        "stopped_early": state.stopped_early,
        "loss": state.loss,
        "eval_loss_before": before,
        "eval_loss": state.held_out.get(str(trainer.steps)),
        "eval_reward_before": 0.0 - before if "eval_reward" in state.last_evaluation and before is not None else None,
        "eval_reward": state.last_evaluation.get("eval_reward"),
        "eval_reward_accuracy": state.last_evaluation.get("eval_reward_accuracy"),
        "eval_reward_margin": state.last_evaluation.get("eval_reward_margin"),
        "best": checkpoints.best(folder, state.held_out, trainer.steps),
        "tokens": state.tokens,
        "computed_tokens": state.tokens - state.shared_tokens,
        "tokens_per_second": state.tokens / state.seconds["steps"],
        "decoding_wait_seconds": tower.decoding.waited if tower and trainer.resolved.image_tokens else None,
        "peak_bytes": max(state.peak_bytes, peak_bytes(trainer.hardware.device)),
        "seconds": sum(state.seconds.values()),
        "seconds_by_part": state.seconds,
        "device": _gpus(trainer),
        "plan": asdict(trainer.plan),
    }
