"""Compiles every kernel for a given GPU, without one. Prints each one's name and bytes of shared memory, as JSON."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from strop.kernels.adamw import AdamW
from strop.kernels.adapter import Adapter
from strop.kernels.attention import attend
from strop.kernels.convolution import convolve
from strop.kernels.delta import chunk_size, delta_rule
from strop.kernels.delta_paths import unrolled
from strop.kernels.dora import dora_linear
from strop.kernels.dropout import Dropout, drop, rng_state
from strop.kernels.expert_gate import expert_gate
from strop.kernels.experts import ExpertAdapter, ExpertLinear
from strop.kernels.few_rows import linear_few_rows, suits_few_rows
from strop.kernels.fp8_rows import to_fp8
from strop.kernels.fp8_weights import Fp8Weight
from strop.kernels.frozen import Dense, FourBit
from strop.kernels.gate import gate
from strop.kernels.gated_norm import gated_norm
from strop.kernels.grouped import Routing
from strop.kernels.heads import Heads, split_heads
from strop.kernels.launch import compiling, dependent_launch
from strop.kernels.layout import Layout
from strop.kernels.linear import linear, linear_with_margin, margin_for
from strop.kernels.loss import Head, head_loss
from strop.kernels.norm import Update, add_norm
from strop.kernels.padded import PADDING
from strop.kernels.paged import PAGE, Cache, PagedBatch
from strop.kernels.paged_attention import attend_paged
from strop.kernels.paged_heads import split_and_store
from strop.kernels.recurrent import recur
from strop.kernels.sampling import draw, token_logprobs
from strop.kernels.trainable import TrainableMatrix
from strop.models.bitlm.attention import Noise, Scoring
from strop.models.bitlm.block import Block, Context, block_triton
from strop.models.bitlm.linear import BinaryLinear, PreparedLinear
from strop.models.quant.formats import pack
from strop.models.recompute import backward


def bitlm_layer(stream, head_dim, layout):
    width = stream.shape[1]

    def layer(outputs):
        parts = [torch.zeros(shape, requires_grad=True) for shape in ((outputs, width), outputs, outputs)]
        for part in parts:
            part.grad = torch.zeros_like(part)
        prepared = PreparedLinear(BinaryLinear(*parts), stream.dtype)
        prepared.refresh()
        return prepared

    scoring, noise = Scoring(torch.ones(width // head_dim), 0.125, 0.1), Noise(torch.ones(64).int(), torch.ones(()))
    block = Block(*(layer(width * times) for times in (3, 1, 2, 1)))
    return block_triton(stream, None, block, Context(layout, scoring, noise, 1e-6), 0)[0]


@dependent_launch()
def launch_generation(dtype, has_dot):
    def new(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype)

    zeros, table = new(3, dtype=torch.int32), new(2, 16, dtype=torch.int32)
    prefill = PagedBatch({}, zeros, zeros, (3,))
    for batch in (PagedBatch({}, zeros, zeros), replace(prefill, lasts=zeros), prefill):
        states = Cache(0, table, (new(2, 4, 1024), new(2, 4, 128, 128).float()))
        recur(new(3, 1024), new(3, 8), new(4, 1024), new(4).float(), new(4).float(), batch, states)
        for head_dim in (128, 256, 512) if has_dot else ():
            attend_paged(
                new(3, 8, head_dim),
                batch,
                Cache(512, table, (new(2, PAGE, 2, head_dim),) * 2),
                1.0,
                new(8) if head_dim == 128 else None,
            )
    kinds = Heads(0, 4, new(128), True), Heads(4, 2, new(128), True), Heads(6, 2)
    split_and_store(
        new(3, 1024), kinds, new(3, 128).float(), 1e-6, batch, Cache(512, table, (new(2, PAGE, 2, 128),) * 2)
    )
    gate(add_norm(new(3, 2048), Update(new(3, 2048)), new(2048), 1e-6)[1])
    gated_norm(new(3, 4, 128), new(3, 512), new(128), 1e-6)
    token_logprobs(new(3, 50000), draw(new(3, 50000), new(3).float(), new(3).float()))
    if has_dot:
        linear_with_margin(new(3, 2048), Dense(new(256, 2048 + 128), 128), None)
    matrix, adapter = torch.randn(64, 2048), Adapter(new(16, 2048), new(64, 16), ((0, 64),), 2.0)
    for weight in (Dense(matrix.to(dtype)), FourBit((pack(matrix, "nf4"),), dtype), Fp8Weight.of([matrix], dtype)):
        for rows in (1, 16, 64):
            if suits_few_rows(rows, weight, adapter):
                linear_few_rows(new(rows, 2048), weight, None, adapter)


def launch_experts(dtype):
    def new(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    matrix, a, b = torch.randn(4 * 256, 256), new(64, 256, dtype=torch.float32), torch.zeros(256, 64)
    a.grad, b.grad = torch.zeros_like(a), torch.zeros_like(b)
    frozen = ExpertLinear(FourBit((pack(matrix, "nf4"),), dtype), 4, new(4, 256).data, ExpertAdapter(a, b, 4, 2.0))
    trained = ExpertLinear(TrainableMatrix(new(4, 256, 256).data, torch.zeros(4, 256, 256)), 4)
    routing = Routing.of(torch.tensor([[0, 1]] * 3), 4)
    frozen.into(new(3, 256), replace(routing, few=True))
    for y in (
        frozen.into(new(3, 256), routing),
        trained.out_of(new(6, 256), routing),
        expert_gate(new(6, 1536), new(6, dtype=torch.float32), False, (1.702, 7.0)),
        attend(new(3, 8, 64), new(3, 1, 64), new(3, 1, 64), Layout.of([3], [0], "triton", a.device), 128, 1.0, new(8)),
        attend(*(new(3, n, 256) for n in (8, 2, 2)), Layout.of([3], [0], "triton", a.device, False, [0, 2]), 128, 1.0),
    ):
        backward([y], [y.detach()])


def launch_everything(dtype, has_dot):
    def new(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def forward_backward(y):
        backward([y], [y.detach()])

    launch_generation(dtype, has_dot)
    layout = Layout.of([3], [0], "triton", torch.device("cpu"))
    for trained in (False, True):

        def param(*shape, trained=trained):
            return new(*shape).requires_grad_(trained)

        update = Update(new(3, 4096), param(4096), new(1).data)
        forward_backward(torch.add(*add_norm(new(3, 4096), update, param(4096), 1e-6)))
        forward_backward(*split_heads(new(3, 4096), (Heads(0, 16, param(256), True),), 256, torch.zeros(3, 64), 1e-6))
        forward_backward(convolve(new(3, 1024), param(4, 1024), layout, 128, 4))
        forward_backward(gated_norm(new(3, 4, 128), new(3, 512), param(128), 1e-6))
    forward_backward(gated_norm(new(3, 4, 256), new(3, 1024), None, 1e-6))
    for in_8bit in (False, True):
        values = torch.zeros(1024)
        AdamW(values, values.to(dtype), 512, (0.9, 0.99), 0.1, in_8bit).update(values.clone(), 1.0, 1, 0.1)
    forward_backward(gate(new(3, 6144), gelu=True))
    dora = Adapter(*(torch.ones(shape) for shape in ((16, 64), (320, 16))), ((0, 320),), 2.0, None, torch.ones(320))
    for part in (dora.a, dora.b, dora.magnitude):
        part.grad = torch.zeros_like(part)
    forward_backward(dora_linear(new(3, 64), Dense(new(320, 64).data), new(320).data, dora))
    drop(new(3, 1024).data, mask := Dropout(rng_state(0, 0.1), 1))
    head_loss(new(3, 16).data, Head(new(32000, 16).data, cap=30.0), torch.zeros(3, dtype=torch.int64), 3, 1.0)
    packed = pack(torch.randn(256, 256), "nf4")
    FourBit((packed,), dtype).materialize()
    if has_dot:
        launch_experts(dtype)
        forward_backward(delta_rule(new(3, 64, 128), 16, new(3, 32).float(), new(3, 32).float(), layout))
        tree = unrolled(layout, chunk_size(layout, 128), 3)
        forward_backward(delta_rule(new(3, 64, 128), 16, new(3, 32).float(), new(3, 32).float(), layout, tree))
        for head_dim in (64, 128):
            forward_backward(bitlm_layer(new(3, 1536), head_dim, layout))
        for head_dim in (64, 128, 256, 512):
            q, k, v = new(3, 4, head_dim), new(3, 2, head_dim), new(3, 2, head_dim)
            forward_backward(attend(q, k, v, layout, None, 1.0))
            if head_dim == 256:
                forward_backward(attend(q, k, v, layout.attending(np.arange(3)), None, 1.0))
            if head_dim == 128:
                forward_backward(attend(q, k, v, replace(layout, dense=0), None, 1.0))
        for rank, dropout in ((16, None), (32, None), (128, None), (16, mask), (128, mask), (256, mask)):
            a, b = torch.zeros(rank, 256, requires_grad=True), torch.zeros(256, rank)
            a.grad, b.grad = torch.zeros_like(a), torch.zeros_like(b)
            weight = FourBit((packed,), dtype, margin_for(rank))
            fp8 = Fp8Weight.of([torch.randn(256, 256)], dtype, PADDING if rank <= PADDING else 0, fp8_inputs=True)
            for each in (weight, fp8):
                forward_backward(linear(new(3, 256), each, None, Adapter(a, b, ((0, 256),), 2.0, dropout)))
            forward_backward(linear(gate(new(3, 512)), weight, None, Adapter(a, b, ((0, 256),), 2.0, dropout)))
        forward_backward(gate(new(3, 2 * 12288), fp8=True))
        head_loss(new(3, 16).data, Head(new(32000, 16).data).in_fp8(), torch.zeros(3, dtype=torch.int64), 3, 1.0)
        forward_backward(torch.add(*add_norm(new(3, 4096), Update(new(3, 4096)), new(4096).data, 1e-6, fp8=True)))
        for width in (6144, 57344):
            to_fp8(new(3, width).data)


def compiled_for(capability):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    found = []
    triton.knobs.compilation.listener = lambda metadata, **_: found.append(metadata)
    with compiling():
        launch_everything(torch.bfloat16 if capability >= 80 else torch.float16, has_dot=capability >= 80)
    return found


if __name__ == "__main__":
    print(json.dumps([(each["name"], each["shared"]) for each in compiled_for(int(sys.argv[1]))]))
