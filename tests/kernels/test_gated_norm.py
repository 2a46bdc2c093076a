import pytest
from forms import assert_as_exact_as_plain, draw, with_gradients

from strop.kernels.gated_norm import gated_norm


@pytest.mark.parametrize("size", [24, 128])
def test_gated_norm(size):
    def compute(dtype):
        x, z = draw(9, 3, size).to(dtype).requires_grad_(), draw(9, 4 * size).to(dtype).requires_grad_()
        weight = draw(size).to(dtype).requires_grad_(size == 24)
        return with_gradients([gated_norm(x, z[:, size:], weight, 1e-2)], [x, z, *[weight] * weight.requires_grad])

    assert_as_exact_as_plain(compute)


def test_attentions_gate_has_no_norm():
    def compute(dtype):
        x, z = draw(9, 3, 256).to(dtype).requires_grad_(), draw(9, 768).to(dtype).requires_grad_()
        return with_gradients([gated_norm(x, z, None, 0.0)], [x, z])

    assert_as_exact_as_plain(compute)
