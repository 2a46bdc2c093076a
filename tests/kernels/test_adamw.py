import pytest
import torch
from forms import DEVICE, HALF, draw

from strop.kernels.adamw import AdamW
from strop.kernels.launch import form

SIZE = 1500


def gradient(step):
    """Noise about a trend, at sizes that differ a thousandfold between neighbours; and some that are always zero."""
    sizes = 10.0 ** (torch.arange(SIZE, device=DEVICE) % 4 - 5) * (torch.arange(SIZE, device=DEVICE) < 1200)
    return (draw(SIZE, seed=step) + draw(SIZE, seed=-1) / 2) * sizes


def moved(name, in_bytes, steps):
    values = draw(SIZE)
    optimizer = AdamW(values, values.to(HALF), 700, (0.9, 0.99), 0.1, in_bytes)
    with form(name):
        for step in range(1, steps + 1):
            optimizer.update(4 * gradient(step), 0.25, step, 1e-2)
    assert torch.equal(optimizer.copy, values.to(HALF))
    return values - draw(SIZE)


def moved_by_torch(steps):
    parts = [part.clone() for part in draw(SIZE).tensor_split([700])]
    groups = [{"params": [part], "weight_decay": decay} for part, decay in zip(parts, [0.1, 0], strict=True)]
    optimizer = torch.optim.AdamW(groups, 1e-2, (0.9, 0.99))
    for step in range(1, steps + 1):
        parts[0].grad, parts[1].grad = gradient(step).tensor_split([700])
        optimizer.step()
    return torch.cat(parts) - draw(SIZE)


@pytest.mark.parametrize("name", ["plain", "triton"])
def test_it_is_torchs(name):
    torch.testing.assert_close(moved(name, False, 5), moved_by_torch(5), rtol=0, atol=2e-6)


def test_in_bytes_small_and_large_gradients_alike_move_as_in_fp32():
    ours, truth = moved("plain", True, 300), moved_by_torch(300)
    for size in range(4):
        assert (ours - truth)[size:1200:4].norm() < 0.05 * truth[size:1200:4].norm()
    assert (ours.dot(truth) / truth.dot(truth)).item() == pytest.approx(1, abs=0.01)
    assert not ours[1200:].any()


def test_in_bytes_both_forms_round_alike(monkeypatch):
    monkeypatch.setattr("strop.kernels.adamw._SLICE", 512)
    differences = (moved("triton", True, 5) - moved("plain", True, 5)).abs()
    assert (differences > 2e-6).sum() <= 3  # where the last bit of a logarithm tips a rounding
    assert differences.max() < 1e-3
