"""A generator for a model as it was trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from strop.generation.generator import Generator
from strop.generation.selfcheck import kernels_work
from strop.job import Plan
from strop.kernels.launch import start_triton
from strop.planning.memory import matrix_bytes
from strop.runs.trained import Trained
from strop.runtime.hardware import DTYPES, detect_hardware, limit_memory

_WEIGHTS_SHARE = 0.75  # of the VRAM, past which embeddings stay on the host, at the cost of CUDA graphs


@contextmanager
def generator_of(subject: Trained, plan: Plan, keep_prefixes: bool = False) -> Iterator[Generator]:
    hardware, model = detect_hardware(), subject.architecture
    limit_memory(hardware.device, plan.memory_bytes)
    if (resident := subject.resident) and resident.holds(subject.checkpoint, subject.job.weights, subject.job.dtype):
        with subject.running():
            yield resident.generator
        return
    triton = hardware.uses_triton(DTYPES[subject.dtype]) and not plan.eager
    if triton:
        start_triton()
    with subject.running() as storage:
        matrices = sum(fused.size for fused in model.all_linears())
        itemsize = storage.dtype.itemsize
        held = matrix_bytes(replace(subject.job, dtype="fp32" if itemsize == 4 else "bf16"), model)
        size = held + (model.parameters - matrices) * itemsize
        short = size > _WEIGHTS_SHARE * min(hardware.memory, plan.memory_bytes or hardware.memory)
        fold = triton and hardware.modern
        storage = replace(storage, fold=fold, embedding_on_host=short and bool(hardware.capability))
        if triton and not kernels_work(subject.backend, storage, hardware):
            storage, plan = replace(storage, fold=False), replace(plan, eager=True)
        yield Generator(subject.backend.load_for_generation(storage), plan, keep_prefixes)
