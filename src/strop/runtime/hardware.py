"""The device that a job runs on, and what it can do."""

import logging
import os
import platform
import re
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from strop.job import UserError
from strop.kernels.jit import triton
from strop.kernels.launch import missing_build_tool

log = logging.getLogger("strop")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# What a process holds outside PyTorch's allocator: the CUDA context, and the code of the kernels that it has run.
CONTEXT_BYTES = 768 * 2**20


@dataclass(frozen=True)
class Hardware:
    name: str
    memory: int  # that this process can have, context included
    capability: tuple[int, int] | None = None  # None for a CPU
    triton: bool = False
    unified: bool = False  # whether its memory is the host's, so that moving things there frees nothing
    count: int = 1  # how many train together
    host_memory: int | None = None  # this process's share of what is free, for offloading; None where it is unknown

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.capability else torch.device("cpu")

    @property
    def modern(self) -> bool:
        """Whether it has bf16, and tensor cores that Triton uses: Ampere and later."""
        return self.capability is not None and self.capability >= (8, 0)

    def uses_triton(self, dtype: torch.dtype) -> bool:
        """Not in fp32, which Triton's matmuls would round to TF32."""
        return self.triton and dtype != torch.float32

    def arithmetic(self, dtype: str) -> str:
        """A job's --dtype, with auto resolved."""
        if dtype == "bf16" and self.capability and not self.modern:
            raise UserError(f"The {self.name} has no bf16 arithmetic. Use --dtype fp16, or leave the option out.")
        if dtype != "auto":
            return dtype
        if self.modern:
            return "bf16"
        return "fp16" if self.capability else "fp32"

    def cure_for_overflow(self, dtype: str) -> str:
        """What to try when a loss or a gradient is not finite."""
        if dtype != "fp16":
            return "a lower --lr"
        return "--dtype bf16 or fp32" if self.modern else "--dtype fp32"


def detect_hardware() -> Hardware:
    if not torch.cuda.is_available():
        return Hardware("CPU", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if torch.version.hip:
        raise UserError(
            "This PyTorch is built for AMD's ROCm, and strop's kernels are for NVIDIA GPUs. "
            "To run on the CPU, hide the GPU with HIP_VISIBLE_DEVICES=-1."
        )
    memory = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() + CONTEXT_BYTES
    facts = torch.cuda.get_device_properties(torch.cuda.current_device())
    capability, unified = (facts.major, facts.minor), bool(facts.is_integrated)
    return Hardware(facts.name, memory, capability, _triton_works(), unified, host_memory=_free_host_memory())


@cache
def _triton_works() -> bool:
    if triton and (tool := missing_build_tool()):
        log.warning(f"Triton needs {tool}. Without it strop runs plain PyTorch, which is slower and takes more memory.")
        return False
    return triton is not None


def _free_host_memory() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container sees the whole machine's memory, but is held to its own limit
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def limit_memory(device: torch.device, memory: int | None) -> None:
    """Hold the allocator to `memory`, and count its peak from now."""
    if device.type != "cuda":
        return
    # Micro-batches differ in size, which would fragment fixed segments. Some WSL2 drivers cannot map growing ones.
    on_wsl = "microsoft" in platform.release().lower()
    if not on_wsl and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(max(memory - CONTEXT_BYTES, 0) / total, 1.0) if memory else 1.0)
    torch.cuda.reset_peak_memory_stats(device)


@contextmanager
def limit_restored() -> Iterator[None]:
    """Undo any `limit_memory` inside, so that --memory does not go on limiting the caller's own code."""
    before = torch.cuda.get_per_process_memory_fraction() if torch.cuda.is_initialized() else 1.0
    try:
        yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.set_per_process_memory_fraction(before)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Graphs, cuBLAS and Triton take memory outside PyTorch's allocator, and have no error type for it."""
    return isinstance(error, torch.OutOfMemoryError) or bool(re.search("out of memory|ALLOC_FAILED", str(error)))


def clock(device: torch.device) -> float:
    """The time, once the GPU has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def peak_bytes(device: torch.device) -> int:
    """The most that the allocator has reserved, graph pools included; on a CPU, the process's peak."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak_host_bytes()


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
