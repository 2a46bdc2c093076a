import pytest
import torch
from forms import DEVICE, HALF, draw
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.kernels.adapter import Adapter
from strop.kernels.dropout import Dropout, noise_for
from strop.kernels.eightbit import EightBit
from strop.kernels.frozen import Dense
from strop.kernels.gate import gate
from strop.kernels.launch import form
from strop.kernels.linear import linear
from strop.kernels.narrow import forget, narrow
from strop.kernels.norm import Update, add_norm
from strop.kernels.room import ROOM
from strop.models.recompute import backward

ROUNDING = 0.027  # of e4m3, as a share of the rms


def values(rows):
    return rows.values[:, :-ROOM].float() * rows.scales


def error(ours, truth):
    return ((ours.float() - truth.float()).norm() / truth.float().norm()).item()


def assert_rounded_as_plain(rows, x):
    with form("plain"):
        plain = narrow(x.detach())
    assert torch.equal(rows.scales, plain.scales)
    assert torch.equal(values(rows), values(plain))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(-50, 50), st.integers(256, 3000), st.sampled_from([1, 300]))
def test_rows_of_any_size_keep_three_bits_and_ignore_their_neighbours(exponent, width, outlier):
    x = draw(3, width) * 2.0**exponent
    x[:, 0], x[1] = x[:, 0] * outlier, 0
    rounded = values(narrow(x))
    assert error(rounded[:, 1:] / 2.0**exponent, x[:, 1:] / 2.0**exponent) < 1.2 * ROUNDING
    assert torch.equal(rounded[2:], values(narrow(x[2:])))
    assert not rounded[1].any()


@pytest.mark.parametrize("name", ["plain", "triton"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_so(name, bad):
    x = draw(2, 64)
    x[0, 5] = bad
    with form(name):
        assert values(narrow(x)).isfinite().all(1).tolist() == [False, True]


@pytest.mark.parametrize("width", [40, 4096, 40000])
def test_narrow(width):
    x = draw(3, width).to(HALF)
    with form("triton"):
        assert_rounded_as_plain(narrow(x), x)


@pytest.mark.parametrize("made_by", ["gate", "norm", "sandwich"])
def test_kernels_round_their_outputs_and_gradients_in_passing(made_by):
    x, weight, seen = draw(5, 2400).to(HALF).requires_grad_(), draw(2400).to(HALF), []
    source = x.clone()
    source.register_hook(lambda gradient: seen.append((forget(gradient), gradient)))
    with form("triton"):
        update = Update(source, weight if made_by == "sandwich" else None)
        y = gate(source, narrow=True) if made_by == "gate" else add_norm(x, update, weight, 1e-6, narrow=True)[1]
        assert_rounded_as_plain(forget(y), y)
        backward([y], [draw(*y.shape).to(HALF)])
    assert_rounded_as_plain(*seen[0])


def results(weight, rank, spans, dropout=0.0, size=1.0):
    a, b = draw(rank * len(spans), 192) / 16, draw(sum(stop - start for start, stop in spans), rank) / 8 * size
    a.grad, b.grad = torch.zeros_like(a), torch.zeros_like(b)
    mask = Dropout(noise_for(3, dropout).to(DEVICE), 2) if dropout else None
    x = draw(37, 192).to(HALF).requires_grad_()
    y = linear(x, weight, draw(400).to(HALF), Adapter(a.requires_grad_(), b, spans, 2.0, mask) if spans else None)
    backward([y], [draw(37, 400).to(HALF)])
    return [y, x.grad, *(a.grad, b.grad) * bool(spans)]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize(
    ("rank", "spans"), [(16, ((0, 320), (320, 400))), (5, ((320, 400),)), (80, ((0, 7), (9, 400))), (16, ())]
)
def test_products_are_within_the_rounding_of_two_factors_and_the_forms_agree(rank, spans, dropout):
    matrix = draw(400, 192) / 16

    def weight():
        return EightBit.of([matrix], HALF, ROOM * (0 < rank * len(spans) <= ROOM), narrows=True)

    truths, plains = results(Dense(matrix.to(HALF)), rank, spans, dropout), results(weight(), rank, spans, dropout)
    with form("triton"):
        ours = results(weight(), rank, spans, dropout)
    for index, (truth, plain, mine) in enumerate(zip(truths, plains, ours, strict=True)):
        # The adapter's gradients come from x and dy as they are, and see none of FP8's rounding.
        assert error(plain, truth) <= (1.5 * ROUNDING if index < 2 else 0)
        assert error(mine, plain) < ROUNDING / 3


@pytest.mark.parametrize("name", ["plain", "triton"])
def test_an_adapter_too_large_for_the_margin_is_never_clipped_in_silence(name):
    weight = EightBit.of([draw(400, 192) / 16], HALF, ROOM, narrows=True)
    with form(name):
        assert results(weight, 4, ((0, 400),), size=20)[0].isfinite().all()
        assert not results(weight, 4, ((0, 400),), size=200)[0].isfinite().all()


@pytest.mark.parametrize(("size", "outlier"), [(1e-4, 1), (0.02, 1), (0.02, 2000), (30, 1)])
def test_weights_keep_three_bits_and_never_saturate(size, outlier):
    matrix = draw(256, 256) * size
    matrix[0, 0] = size * outlier
    rounded = EightBit.of([matrix], torch.float32).framed()
    assert error(rounded[1:], matrix[1:]) < 1.1 * ROUNDING
    assert rounded[0, 0].item() == pytest.approx(size * outlier, rel=2**-4)
