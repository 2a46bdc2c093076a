"""No kernel misreads a non-contiguous tensor: one with a wider row stride, or a transposed one."""

from unittest import mock

import pytest
import torch
from forms import DEVICE, HALF, draw, layout

from strop.kernels import fp8_matmul
from strop.kernels.adapter import Adapter
from strop.kernels.convolution import convolve
from strop.kernels.dropout import Dropout, drop, rng_state
from strop.kernels.fp8_weights import Fp8Weight
from strop.kernels.frozen import Dense
from strop.kernels.gate import _gate_forward, gate
from strop.kernels.gated_norm import gated_norm
from strop.kernels.heads import Heads, split_heads
from strop.kernels.launch import form, launch
from strop.kernels.linear import linear
from strop.kernels.norm import Update, add_norm
from strop.kernels.padded import PADDING
from strop.models.recompute import backward


def adapter(rank=4, dropout=0.0):
    a, b = draw(rank, 64) / 8, draw(64, rank) / 8
    a.grad, b.grad = torch.zeros_like(a), torch.zeros_like(b)
    mask = Dropout(rng_state(3, dropout).to(DEVICE), 1) if dropout else None
    return Adapter(a.requires_grad_(), b, ((0, 64),), 2.0, mask)


OPERATIONS = {
    "gate": gate,
    "norm": lambda x: add_norm(x, Update(x), draw(64).to(HALF), 1e-6)[1],
    "gated_norm": lambda x: gated_norm(x.unflatten(1, (4, 16)), x, draw(16).to(HALF), 1e-6),
    "heads": lambda x: split_heads(x, (Heads(0, 4, rotary=True),), 16, draw(5, 16), 1e-6)[0].flatten(1),
    "convolution": lambda x: convolve(x, draw(4, 64).to(HALF), layout([2, 3]), 16, 2).flatten(1),
    "linear": lambda x: linear(x, Dense(draw(128, 128).to(HALF) / 8, 64), None, adapter(dropout=0.5)),
    "fp8": lambda x: linear(x, Fp8Weight.of([draw(64, 64) / 8], HALF, PADDING, fp8_inputs=True), None, adapter()),
}
LAYOUTS = {"strided": lambda x: torch.cat([x, -x], 1)[:, : x.shape[1]], "transposed": lambda x: x.T.contiguous().T}


@pytest.mark.parametrize("arranged", LAYOUTS)
@pytest.mark.parametrize("name", OPERATIONS)
def test_results_do_not_depend_on_the_strides_of_inputs_or_gradients(name, arranged):
    def forward_backward(arrange):
        x = arrange(draw(5, 64).to(HALF)).requires_grad_()
        y = OPERATIONS[name](x)
        backward([y], [arrange(draw(*y.shape, seed=1).to(HALF))])
        return y, x.grad

    with form("triton"):
        torch.testing.assert_close(forward_backward(LAYOUTS[arranged]), forward_backward(lambda x: x))


def test_dropout_of_a_transposed_tensor():
    x, mask = draw(5, 64), adapter(dropout=0.5).dropout
    with form("triton"):
        assert torch.equal(drop(LAYOUTS["transposed"](x), mask), drop(x, mask))


def test_a_launch_refuses_a_layout_that_the_kernel_does_not_declare():
    x, constants = draw(5, 64), {"GELU": False, "WIDTH": 32, "BLOCK": 32}
    with pytest.raises(ValueError, match="cannot read fused"):
        launch(_gate_forward, (5,), LAYOUTS["strided"](x), draw(5, 32), None, None, 32, **constants)
    with pytest.raises(ValueError, match="cannot read y"):
        launch(_gate_forward, (5,), x, draw(32, 5).T, None, None, 32, **constants)


@pytest.mark.parametrize(("rank", "dropout"), [(4, 0.0), (4, 0.5), (192, 0.0), (0, 0.0)])
def test_fp8_is_right_on_ada_whose_matmul_ignores_strides(monkeypatch, rank, dropout):
    def as_on_ada(a, b, a_scales, b_scales, bias, result_scale, out_dtype, use_fast_accum, out):
        a, b = a.as_strided(a.shape, (a.shape[1], 1)), b.as_strided(b.shape, (1, len(b)))
        return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)

    def forward_backward():
        x = draw(5, 64).requires_grad_()
        weight = Fp8Weight.of([draw(64, 64) / 8], torch.float32, PADDING if 0 < rank <= PADDING else 0, fp8_inputs=True)
        y = linear(x, weight, None, adapter(rank, dropout) if rank else None)
        backward([y], [draw(5, 64, seed=1)])
        return y, x.grad

    emulated = forward_backward()
    monkeypatch.setattr(fp8_matmul, "has_fp8_matmul", lambda *_: True)
    monkeypatch.setattr(fp8_matmul, "_scaled_mm_reads_strides", fp8_matmul._scaled_mm_reads_strides.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    with mock.patch.object(torch, "_scaled_mm", side_effect=as_on_ada) as matmul:
        torch.testing.assert_close(forward_backward(), emulated)
    assert matmul.call_count == 2
