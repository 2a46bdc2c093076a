"""On a kind of GPU that strop was not tested on, one tiny step of the job's kernels is checked against the CPU."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from strop.corpus.example import TokenSequence
from strop.corpus.forest import Forest, merged
from strop.job import Job, UserError
from strop.job.resolved import ResolvedPlan
from strop.kernels.adamw import AdamW
from strop.kernels.launch import form
from strop.models.architecture import module_names
from strop.models.backend import Backend
from strop.models.model import Model
from strop.models.peft.targets import adapted, short_names
from strop.models.storage import Storage
from strop.objectives.sft import Supervised
from strop.planning.planner import Planner
from strop.planning.speed import suits_fp8_head
from strop.runtime import verdicts
from strop.runtime.hardware import DTYPES, Hardware
from strop.training.micro_batches import MicroBatchRunner, Task

log = logging.getLogger("strop")
_LENGTHS = (150, 70, 3)


def checked_hardware(planner: Planner) -> Hardware:
    """The planner's hardware, without Triton if its kernels give wrong results."""
    job, hardware, (eager, attention) = planner.job, planner.hardware, planner.kernels()
    if hardware.capability in (None, *verdicts.TESTED) or (eager and job.weights != "fp8"):
        return hardware
    if not eager and _agrees(job, planner.backend, hardware, False, attention):
        return hardware
    if not _agrees(job, planner.backend, hardware, True, "plain"):
        raise UserError(
            f"On the {hardware.name}, even plain PyTorch gives wrong results with --weights {job.weights} in "
            f"{job.dtype}. Use another --weights or --dtype, or another release of PyTorch."
        )
    if not eager:
        log.warning(f"strop's kernels give wrong results on the {hardware.name}. It runs plain PyTorch, more slowly.")
    return replace(hardware, triton=False)


def _agrees(job: Job, backend: Backend, hardware: Hardware, eager: bool, attention: str) -> bool:
    options = [job.method, job.weights, job.dtype, job.rank, job.dropout > 0, job.targets, job.optimizer]
    key = [repr(backend.architecture), options, attention]
    return verdicts.agrees(hardware, eager, key, lambda: step_error(job, backend, hardware, eager, attention))


def step_error(job: Job, backend: Backend, hardware: Hardware, eager: bool, attention: str) -> float:
    """The largest relative error of the loss, the gradient and the update, in a miniature of the model."""
    tokens = sum(_LENGTHS)
    resolved = ResolvedPlan(1, tokens, tokens, 0, "none", attention, eager, False)
    resolved = replace(resolved, fp8_head=suits_fp8_head(job) and not eager)
    if "share" not in backend.unsupported:
        resolved = replace(resolved, share=True, supervised=0.5)
    small = backend.miniature()
    kinds = set(short_names(adapted(job, backend.architecture)))
    targets = [name for name in short_names(module_names(small.architecture.all_linears())) if name in kinds]
    job = replace(job, targets=tuple(targets) or Job.targets)
    on_cpu = Storage(job.weights, torch.float32, torch.device("cpu"), fp8_inputs=job.weights == "fp8")
    truths = _step(Model(job, small, on_cpu), replace(resolved, eager=True, attention="plain"), None)
    on_gpu = replace(on_cpu, dtype=DTYPES[job.dtype], device=hardware.device, fold=not eager and hardware.modern)
    results = _step(Model(job, small, on_gpu), resolved, truths[1])
    errors = [(got.cpu() - truth).norm() / truth.norm() for got, truth in zip(results, truths, strict=True)]
    return float(torch.stack(errors).max())


def _step(model: Model, resolved: ResolvedPlan, gradient: Tensor | None) -> list[Tensor]:
    """The update is from the given `gradient`, since Adam's first step would magnify the rounding of small values."""
    job, trained, generator = model.job, model.parameters, torch.Generator().manual_seed(0)
    if job.method != "full":  # B starts at zero, which would leave A without a gradient
        trained.values += 0.01 * torch.randn(len(trained.values), generator=generator).to(trained.device)
    ids = np.random.default_rng(0).integers(model.backend.architecture.vocab_size, size=sum(_LENGTHS))
    model.seed(0, 0, training=True)
    ids[_LENGTHS[0] :][:40] = ids[:40]  # the second sequence branches off the first
    sequences = [TokenSequence.unmasked(part) for part in np.split(ids, np.cumsum(_LENGTHS)[:-1])]
    forest = merged(sequences) if resolved.share else Forest.unmerged(sequences)
    loss = MicroBatchRunner(model, resolved)(forest, Task(Supervised(), 1.0))[:1].float()
    update = torch.zeros_like(trained.values)
    with form(resolved.form):
        optimizer = AdamW(update, None, 0, job.betas, 0.0, job.optimizer == "adamw8bit")
        optimizer.update((trained.gradients if gradient is None else gradient).to(update, copy=True), 1.0, 1, 1.0)
    return [loss, trained.gradients, update]
