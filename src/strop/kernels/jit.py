"""What Triton kernels are written with. Without Triton they are plain functions that are never called."""

from typing import TYPE_CHECKING, Any, TypeAlias

try:
    import triton
    import triton.language as tl
except ImportError:  # Macs and CPU builds have none, and use only the plain forms
    triton = tl = None

# What a kernel's run-time arguments are. Triton reads `int` and `float` as 32-bit types, which these leave to it.
# A kernel sees only a tensor's address, so `launch` holds each tensor to the layout that its annotation declares.
if TYPE_CHECKING:
    Pointer: TypeAlias = Any  # a contiguous tensor
    Rows: TypeAlias = Any  # contiguous rows, whose stride is another argument
    Strided: TypeAlias = Any  # every stride is another argument
    Int: TypeAlias = Any
    Float: TypeAlias = Any
    Tile: TypeAlias = Any
else:
    Pointer = Rows = Strided = Int = Float = Tile = tl and tl.tensor  # a kernel may name no global but Triton's own

INTERPRETED = triton and tl.constexpr(triton.knobs.runtime.interpret)  # Triton's interpreter runs no PTX


def kernel(function: Any) -> Any:
    """`triton.jit`, with one compilation for any number of tokens."""
    if not triton:
        return function
    return triton.jit(function, do_not_specialize=["tokens", "key_count", "dense_keys", "dense_from"])
