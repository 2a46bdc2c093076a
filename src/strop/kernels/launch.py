"""Which form of each operation runs, and how Triton kernels are launched and compiled."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from threading import Thread
from typing import Any, Literal

import numpy as np
import torch

from strop.kernels.jit import triton
from strop.kernels.piecewise import before_launch

_form: ContextVar[str] = ContextVar("form", default="plain")
_pdl: ContextVar[bool] = ContextVar("pdl", default=False)
_starting: list[Thread] = []


def missing_build_tool() -> str | None:
    """What Triton lacks to build its launchers, which are C extensions, and how to get it."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler (`apt install gcc`, or set CC)"
    if not os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h")):
        return "Python.h (`apt install python3-dev`)"
    return None


def use_triton() -> bool:
    return _form.get() != "plain"


def use_triton_dot() -> bool:
    """For an operation whose Triton form needs tensor cores."""
    return use_triton() and has_dot()


@contextmanager
def form(name: Literal["plain", "triton", "compile"]) -> Iterator[None]:
    """Choose the form of the operations called inside, on this thread."""
    token = _form.set(name)
    try:
        yield
    finally:
        _form.reset(token)


@contextmanager
def dependent_launch() -> Iterator[None]:
    """Let the kernels launched inside start early, where the GPU can (see pdl.py)."""
    token = _pdl.set(use_triton() and hopper())
    try:
        yield
    finally:
        _pdl.reset(token)


def start_triton() -> None:
    """Start on what Triton does before its first kernel, a second's work, while the caller loads weights."""

    def work() -> None:
        with suppress(Exception):  # the first kernel meets the same fault, and reports it
            triton.runtime.driver.active.get_current_target()
            triton.runtime.cache.triton_key()

    if triton and torch.cuda.is_initialized():
        _starting.append(Thread(target=work, daemon=True))
        _starting[-1].start()


@contextmanager
def compiling() -> Iterator[None]:
    """Compile, side by side, every kernel that the code inside would launch. None runs: its outputs are garbage."""
    while _starting:
        _starting.pop().join()
    with _Compilers() as threads, triton.AsyncCompileMode(threads), form("compile"):
        yield
    # One at a time: in Triton 3.6 all launchers pass through one module, where a thread could pick up another's.
    for compiled in threads.to_load:
        with suppress(triton.OutOfResources):  # which its launch raises again
            compiled._init_handles()


class _Compilers(ThreadPoolExecutor):
    """Threads that also leave each kernel's launcher in Triton's cache: in 3.6, a C compiler builds it."""

    def __init__(self) -> None:
        super().__init__()
        self.to_load: list[Any] = []

    def submit(self, compile_kernel: Any) -> Any:  # type: ignore[override]
        def compile_with_launcher() -> Any:
            compiled = compile_kernel()
            if torch.cuda.is_initialized():
                triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
                self.to_load.append(compiled)
            return compiled

        return super().submit(compile_with_launcher)


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Any:
    for index, x in enumerate(arguments):
        if isinstance(x, torch.Tensor) and not x.is_contiguous():
            name = function.arg_names[index]
            layout = function.fn.__annotations__[name]
            if layout == "Pointer" or (layout == "Rows" and x.stride(-1) != 1):
                raise ValueError(f"{function.fn.__name__} cannot read {name} with strides {x.stride()}")
    if _pdl.get() and "PDL" in function.arg_names:
        constants |= {"PDL": True, "launch_pdl": True}
    before_launch()
    return function.run(*arguments, grid=grid, warmup=_form.get() == "compile", **constants)


def contiguous_rows(x: torch.Tensor) -> torch.Tensor:
    """`x` as a `Rows` argument takes it, copied only if it must be."""
    return x if x.stride(-1) == 1 else x.contiguous()


def pinned(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """In host memory that `device` can copy from while the host goes on."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    staged = torch.empty_like(torch.from_numpy(array), pin_memory=True)
    staged.numpy()[...] = array  # PyTorch's own copy would first wake its threads
    return staged


def send(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return pinned(array, device).to(device, non_blocking=True)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def dot_block(size: int) -> int:
    """The smallest side of a tile that covers `size`, and that `tl.dot` takes."""
    return max(next_power_of_2(size), 16)


@cache
def hopper() -> bool:
    """Whether the GPU has Hopper's 227 KiB of shared memory to a block. Tiles for other GPUs stay within 99 KiB."""
    return not triton.knobs.runtime.interpret and triton.runtime.driver.active.get_current_target().arch == 90


@cache
def has_dot() -> bool:
    """Whether Triton's matmuls use the GPU's tensor cores."""
    return triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch >= 80


@cache
def has_fp8() -> bool:
    return triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch >= 89
