"""A safetensors file as a stream of bytes. The library's own writer wants all the tensors in host memory, twice."""

import json
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
}


def serialised(like: Mapping[str, Tensor], values: Callable[[str], Tensor]) -> Iterator[memoryview]:
    """`like` gives each tensor's shape and type. `values` is asked for one at a time."""
    keys, end = sorted(like, key=lambda key: (-like[key].dtype.itemsize, key)), 0  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for key in keys:
        span = end, (end := end + like[key].shape.numel() * like[key].dtype.itemsize)
        header[key] = {"dtype": _TYPES[like[key].dtype], "shape": like[key].shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for key in keys:
        yield values(key).detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
