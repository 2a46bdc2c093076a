import pytest
import torch
from forms import DEVICE, assert_as_exact_as_plain, draw, with_gradients

from strop.kernels.adapter import Adapter
from strop.kernels.dropout import Dropout, rng_state
from strop.kernels.frozen import Dense
from strop.kernels.gate import MAX_DEFERRED_RANK, gate
from strop.kernels.linear import linear, margin_for


@pytest.mark.parametrize("width", [40, 1536])
@pytest.mark.parametrize("gelu", [False, True])
def test_gate(width, gelu):
    def compute(dtype):
        fused = (4 * draw(11, 2 * width)).to(dtype).requires_grad_()
        return with_gradients([gate(fused, gelu)], [fused])

    assert_as_exact_as_plain(compute)


@pytest.mark.parametrize("rank", [5, 16, MAX_DEFERRED_RANK, MAX_DEFERRED_RANK + 1])
@pytest.mark.parametrize("with_dropout", [False, True])
def test_an_adapted_layer_does_not_save_a_gates_output(rank, with_dropout):
    dropout, margin = Dropout(rng_state(3, 0.5).to(DEVICE), 2) if with_dropout else None, margin_for(rank)

    def compute(dtype):
        fused, a, b = (2 * draw(300, 2 * 200)).to(dtype).requires_grad_(), draw(rank, 200) / 16, draw(48, rank) / 4
        a.grad, b.grad = torch.ones_like(a), torch.ones_like(b)
        weight = Dense(torch.nn.functional.pad(draw(48, 200) / 16, (0, margin, 0, margin)).to(dtype), margin)
        y = linear(gate(fused, with_dropout), weight, None, Adapter(a.requires_grad_(), b, ((0, 48),), 2.0, dropout))
        compute.saved = max(x.untyped_storage().nbytes() for x in y.grad_fn.saved_tensors if x is not None)
        return with_gradients([y], [fused, a, b])

    assert_as_exact_as_plain(compute)
    assert (compute.saved < 300 * 200 * 2) == (rank <= MAX_DEFERRED_RANK)
