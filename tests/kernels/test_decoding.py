import pytest
import torch
from forms import DEVICE, assert_as_exact_as_plain, draw

from strop.kernels.decoding import attend_cached


@pytest.mark.parametrize(
    ("heads", "keys", "size", "width"), [(4, 2, 128, 150), (3, 3, 80, 70), (8, 1, 512, 40), (20, 1, 16, 1)]
)
def test_each_row_sees_its_own_length_or_its_whole_ring(heads, keys, size, width):
    positions = torch.tensor([0, width - 1, width // 2, 3 * width], device=DEVICE)

    def compute(dtype):
        k, v = (draw(5, keys, width + 9, size, seed=seed).to(dtype)[:4, :, :width] for seed in (1, 2))
        return [attend_cached(draw(4, heads, size).to(dtype), k, v, positions, 0.1)]

    assert_as_exact_as_plain(compute)
