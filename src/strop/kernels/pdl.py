"""Programmatic dependent launch (PDL): on Hopper, a kernel starts while the one before it is still running.

A decode step is hundreds of kernels of a few microseconds each, between which the memory bus would idle. Within
`launch.dependent_launch`, a kernel that has a `PDL` argument starts early. It must wait for the earlier ones before it
writes anything, or reads what they write. Until then it may load what the step leaves unchanged, such as weights.
"""

from __future__ import annotations

from strop.kernels.jit import kernel, tl


@kernel
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """For a small kernel: those after it start at once."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@kernel
def wait_before_next(PDL: tl.constexpr) -> None:
    """For a large kernel: those after it start only once it runs, so that no more than one matrix is loaded ahead."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
