import random

import pytest
import torch
from forms import DEVICE, assert_as_exact_as_plain, draw, with_gradients

from strop.kernels.attention import Layout, attend
from strop.kernels.launch import tuned


def check(lengths, heads, keys, size, window, kernel="triton"):
    spans = torch.tensor(lengths)
    ends = spans.cumsum(0)
    starts, ends = (x.repeat_interleave(spans).to(DEVICE, torch.int32) for x in (ends - spans, ends))

    def compute(dtype):
        shapes = enumerate([heads, keys, keys])
        q, k, v = (draw(sum(lengths), n, size, seed=seed).to(dtype).requires_grad_() for seed, n in shapes)
        layout = Layout(starts, ends, kernel if tuned() else "plain", tuple(lengths))
        return with_gradients([attend(q, k, v, layout, window)], [q, k, v])

    assert_as_exact_as_plain(compute)


@pytest.mark.parametrize(
    ("lengths", "heads", "keys", "size", "window"),
    [
        ([300], 2, 1, 64, None),
        ([128, 128, 1, 1, 63], 2, 2, 16, None),
        ([5, 290], 2, 1, 128, 140),
        ([70, 30], 3, 1, 80, 3),
        ([100], 1, 1, 256, None),
    ],
)
def test_documents_and_windows(lengths, heads, keys, size, window):
    check(lengths, heads, keys, size, window)


@pytest.mark.parametrize("seed", range(4))
def test_random_packings(seed):
    rng = random.Random(seed)
    check([rng.choice([1, 2, 31, 64, 65, rng.randint(3, 150)]) for _ in range(5)], 2, 1, 16, rng.choice([None, 64, 9]))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 140])
def test_cudnn(window):
    check([512, 512], 2, 1, 128, window, "cudnn")
