import pytest
from forms import assert_as_exact_as_plain, draw, with_gradients

from strop.kernels.norm import add_norm


@pytest.mark.parametrize("width", [64, 576])
@pytest.mark.parametrize(("updated", "stream_used"), [(True, True), (False, True), (True, False)])
def test_add_norm(width, updated, stream_used):
    def compute(dtype):
        inputs = [draw(19, width, seed=seed).to(dtype).requires_grad_() for seed in range(1 + updated)]
        stream, y = add_norm(inputs[0], inputs[1] if updated else None, draw(width).to(dtype), 1e-2)
        return with_gradients([stream, y] if stream_used else [y], inputs)

    assert_as_exact_as_plain(compute)
