"""Compiles every kernel for a card that is not here. Prints each one's name and bytes of shared memory, as JSON."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from strop.kernels.adamw import AdamW
from strop.kernels.adapter import Adapter
from strop.kernels.attention import Layout, attend
from strop.kernels.binary import Binary, Prepared
from strop.kernels.binary_block import Block, Setting, block_tuned
from strop.kernels.convolution import convolve
from strop.kernels.decoding import attend_cached
from strop.kernels.delta import delta_rule
from strop.kernels.dropout import Dropout, drop, noise_for
from strop.kernels.eightbit import EightBit
from strop.kernels.frozen import FourBit
from strop.kernels.gate import gate
from strop.kernels.gated_norm import gated_norm
from strop.kernels.heads import Heads, split_heads
from strop.kernels.launch import compiling
from strop.kernels.linear import linear, margin_for
from strop.kernels.loss import Head, head_loss
from strop.kernels.narrow import narrow
from strop.kernels.norm import Update, add_norm
from strop.kernels.pointer import Noise, Scoring
from strop.kernels.room import ROOM
from strop.models.formats import pack
from strop.models.recompute import backward


def bitlm_layer(stream, head_size, layout):
    width = stream.shape[1]

    def layer(outputs):
        parts = [torch.zeros(shape, requires_grad=True) for shape in ((outputs, width), outputs, outputs)]
        for part in parts:
            part.grad = torch.zeros_like(part)
        prepared = Prepared(Binary(*parts), stream.dtype)
        prepared.refresh()
        return prepared

    scoring, noise = Scoring(torch.ones(width // head_size), 0.125, 0.1), Noise(torch.ones(64).int(), torch.ones(()))
    block = Block(*(layer(width * times) for times in (3, 1, 2, 1)))
    return block_tuned(stream, None, block, Setting(layout, scoring, noise, 1e-6), 0)[0]


def launch_everything(dtype, with_products):
    def new(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def both_ways(y):
        backward([y], [y.detach()])

    bounds = torch.zeros(3, dtype=torch.int32)
    layout = Layout(bounds, bounds, "triton", (3,))
    for trained in (False, True):

        def small(*shape, trained=trained):
            return new(*shape).requires_grad_(trained)

        both_ways(torch.add(*add_norm(new(3, 4096), Update(new(3, 4096), small(4096), new(1).data), small(4096), 1e-6)))
        both_ways(*split_heads(new(3, 4096), (Heads(0, 16, small(256), True),), 256, torch.zeros(3, 64), 1e-6))
        both_ways(convolve(new(3, 1024), small(4, 1024), layout, 128, 4))
        both_ways(gated_norm(new(3, 4, 128), new(3, 512), small(128), 1e-6))
    both_ways(gated_norm(new(3, 4, 256), new(3, 1024), None, 1e-6))
    for in_bytes in (False, True):
        values = torch.zeros(1024)
        AdamW(values, values.to(dtype), 512, (0.9, 0.99), 0.1, in_bytes).update(values.clone(), 1.0, 1, 0.1)
    both_ways(gate(new(3, 6144), gelu=True))
    drop(new(3, 1024).data, mask := Dropout(noise_for(0, 0.1), 1))
    head_loss(new(3, 16).data, Head(new(32000, 16).data, cap=30.0), torch.zeros(3, dtype=torch.int64), 1.0, 3)
    packed = pack(torch.randn(256, 256), "nf4")
    FourBit((packed,), dtype).framed()
    if with_products:
        both_ways(delta_rule(new(3, 64, 128), 16, new(3, 32).float(), new(3, 32).float(), layout))
        for size in (64, 128):
            both_ways(bitlm_layer(new(3, 1536), size, layout))
        for size in (64, 128, 256, 512):
            q, k, v = new(3, 4, size), new(3, 2, size), new(3, 2, size)
            both_ways(attend(q, k, v, layout, None, 1.0))
            attend_cached(q.data, new(3, 2, 8, size).data, new(3, 2, 8, size).data, bounds.long(), 1.0)
        for rank, dropout in ((16, None), (32, None), (128, None), (16, mask), (128, mask), (256, mask)):
            a, b = torch.zeros(rank, 256, requires_grad=True), torch.zeros(256, rank)
            a.grad, b.grad = torch.zeros_like(a), torch.zeros_like(b)
            weight = FourBit((packed,), dtype, margin_for(rank))
            for each in (weight, EightBit.of([torch.randn(256, 256)], dtype, ROOM * (rank <= ROOM), narrows=True)):
                both_ways(linear(new(3, 256), each, None, Adapter(a, b, ((0, 256),), 2.0, dropout)))
        both_ways(gate(new(3, 2 * 12288), narrow=True))
        both_ways(torch.add(*add_norm(new(3, 4096), Update(new(3, 4096)), new(4096).data, 1e-6, narrow=True)))
        for width in (6144, 57344):
            narrow(new(3, width).data)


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
