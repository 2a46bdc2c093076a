import pytest
import torch
from forms import assert_as_exact_as_plain, draw, with_gradients

from strop.kernels.heads import Heads, split_heads


@pytest.mark.parametrize(("queries", "keys", "size"), [(4, 2, 16), (9, 3, 80), (16, 8, 128)])
@pytest.mark.parametrize("normed", [False, True])
def test_split_heads(queries, keys, size, normed):
    angles = draw(7, size // 2)
    rotation = 1.2 * torch.cat([angles.cos(), angles.sin()], dim=1)

    def compute(dtype):
        joined = draw(7, (queries + 2 * keys) * size).to(dtype).requires_grad_()
        heads = Heads(queries, keys, size, draw(2, size).to(dtype) if normed else None, 1e-2)
        return with_gradients(split_heads(joined, heads, rotation), [joined])

    assert_as_exact_as_plain(compute)
