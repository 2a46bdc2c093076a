import pytest
from forms import assert_as_exact_as_plain, draw, layout, with_gradients

from strop.kernels.convolution import convolve


@pytest.mark.parametrize("size", [24, 128])
def test_convolve(size):
    def compute(dtype):
        x = draw(40, 5 * size).to(dtype).requires_grad_()
        taps = draw(4, 4 * size).to(dtype).requires_grad_(size == 24)
        y = convolve(x[:, : 4 * size], taps, layout([17, 1, 2, 20]), size, 2)
        return with_gradients([y], [x, *[taps] * taps.requires_grad])

    assert_as_exact_as_plain(compute)
