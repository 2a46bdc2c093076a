"""The device that a job runs on, and what it can do."""

import os
import resource
import sys
from dataclasses import dataclass

import torch

from strop.job import UserError
from strop.kernels.launch import triton

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# What a process holds outside PyTorch's allocator: the CUDA context, and the code of the kernels that it has run.
CONTEXT_BYTES = 768 * 2**20


@dataclass(frozen=True)
class Card:
    name: str
    memory: int  # that this process can have, context included
    capability: tuple[int, int] | None = None  # None for a CPU
    triton: bool = False
    unified: bool = False  # whether its memory is the host's, so that moving things there frees nothing
    count: int = 0  # how many train together under torchrun; 0 without it

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.capability else torch.device("cpu")

    @property
    def modern(self) -> bool:
        """Whether it has bf16, and tensor cores that Triton uses: Ampere and later."""
        return self.capability is not None and self.capability >= (8, 0)

    def arithmetic(self, dtype: str) -> str:
        """A job's --dtype, with auto decided."""
        if dtype == "bf16" and self.capability and not self.modern:
            raise UserError(f"The {self.name} has no bf16 arithmetic. Use --dtype fp16, or leave the option out.")
        return dtype if dtype != "auto" else "bf16" if self.modern else "fp16" if self.capability else "fp32"


def this_card() -> Card:
    if not torch.cuda.is_available():
        return Card("CPU", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    memory = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() + CONTEXT_BYTES
    facts = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Card(facts.name, memory, (facts.major, facts.minor), triton is not None, bool(facts.is_integrated))


def confine(device: torch.device, memory: int | None) -> None:
    """Hold the allocator to `memory`, and count its peak from now."""
    if device.type != "cuda":
        return
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        # Passes differ in size, which would leave fixed segments in fragments.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(max(memory - CONTEXT_BYTES, 0) / total, 1.0) if memory else 1.0)
    torch.cuda.reset_peak_memory_stats(device)


def peak_bytes(device: torch.device) -> int:
    """The most that the allocator has reserved, graph pools included; on a CPU, the process's peak."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak_host_bytes()


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
