import pytest
from forms import assert_as_exact_as_plain, draw, layout, with_gradients

from strop.kernels.convolution import convolve


@pytest.mark.parametrize("size", [24, 128])
def test_convolve(size):
    def compute(dtype):
        x = draw(40, 5 * size).to(dtype).requires_grad_()
        y = convolve(x[:, : 4 * size], draw(4, 4 * size).to(dtype), layout([17, 1, 2, 20]), size, 2)
        return with_gradients([y], [x])

    assert_as_exact_as_plain(compute)
