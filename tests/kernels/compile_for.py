"""Compiles every kernel for a card that is not here. Prints each one's name and bytes of shared memory, as JSON."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from strop.kernels.adapter import Adapter
from strop.kernels.attention import Layout, attend
from strop.kernels.dropout import Dropout, drop, noise_for
from strop.kernels.frozen import FourBit
from strop.kernels.gate import gate
from strop.kernels.heads import Heads, split_heads
from strop.kernels.launch import compiling
from strop.kernels.linear import linear, margin_for
from strop.kernels.loss import head_loss
from strop.kernels.norm import add_norm
from strop.models.formats import pack
from strop.models.recompute import backward


def launch_everything(dtype, with_products):
    def new(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def both_ways(y):
        backward(y, y.detach())

    both_ways(torch.add(*add_norm(new(3, 4096), new(3, 4096), new(4096).data, 1e-6)))
    both_ways(gate(new(3, 6144)))
    both_ways(split_heads(new(3, 4096), Heads(16, 8, 128, new(2, 128).data, 1e-6), torch.zeros(3, 128))[0])
    drop(new(3, 1024).data, Dropout(noise_for(0, 0.1), 1))
    head_loss(new(3, 16).data, new(32000, 16).data, torch.zeros(3, dtype=torch.int64), 1.0, 3)
    packed = pack(torch.randn(256, 256), "nf4")
    FourBit((packed,), dtype).framed()
    if with_products:
        bounds = torch.zeros(3, dtype=torch.int32)
        for size in (64, 128, 256):
            q, k, v = new(3, 4, size), new(3, 2, size), new(3, 2, size)
            both_ways(attend(q, k, v, Layout(bounds, bounds, "triton"), None))
        for rank in (16, 32, 128):
            a, b = torch.zeros(rank, 256, requires_grad=True), torch.zeros(256, rank)
            a.grad, b.grad = torch.zeros_like(a), torch.zeros_like(b)
            weight = FourBit((packed,), dtype, margin_for(rank))
            both_ways(linear(new(3, 256), weight, None, Adapter(a, b, ((0, 256),), 2.0)))


def compiled_for(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    found = []
    triton.knobs.compilation.listener = lambda metadata, **_: found.append(metadata)
    with compiling():
        launch_everything(torch.bfloat16 if capability >= 80 else torch.float16, with_products=capability >= 80)
    return found


if __name__ == "__main__":
    print(json.dumps([(each["name"], each["shared"]) for each in compiled_for(int(sys.argv[1]))]))
