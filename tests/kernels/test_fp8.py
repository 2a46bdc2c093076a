import pytest
import torch
from forms import DEVICE, HALF, draw
from hypothesis import given, settings
from hypothesis import strategies as st

from strop.kernels.adapter import Adapter
from strop.kernels.dropout import Dropout, rng_state
from strop.kernels.fp8_rows import pop_fp8, to_fp8
from strop.kernels.fp8_weights import Fp8Weight
from strop.kernels.frozen import Dense
from strop.kernels.gate import gate
from strop.kernels.launch import form
from strop.kernels.linear import linear
from strop.kernels.loss import Head, head_loss
from strop.kernels.norm import Update, add_norm
from strop.kernels.padded import PADDING
from strop.kernels.trainable import TrainableMatrix, trainable_linear
from strop.models.recompute import backward

ROUNDING = 0.027  # e4m3's rounding error, relative to the rms


def dequantized(rows):
    return rows.values[:, :-PADDING].float() * rows.scales


def error(ours, truth):
    return ((ours.float() - truth.float()).norm() / truth.float().norm()).item()


def assert_rounded_as_plain(rows, x):
    with form("plain"):
        plain = to_fp8(x.detach())
    assert torch.equal(rows.scales, plain.scales)
    assert torch.equal(dequantized(rows), dequantized(plain))


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(-50, 50), st.integers(256, 3000), st.sampled_from([1, 300]))
def test_rows_of_any_scale_keep_three_mantissa_bits_whatever_the_other_rows(exponent, width, outlier):
    x = draw(3, width) * 2.0**exponent
    x[:, 0], x[1] = x[:, 0] * outlier, 0
    rounded = dequantized(to_fp8(x))
    assert error(rounded[:, 1:] / 2.0**exponent, x[:, 1:] / 2.0**exponent) < 1.2 * ROUNDING
    assert torch.equal(rounded[2:], dequantized(to_fp8(x[2:])))
    assert not rounded[1].any()


@pytest.mark.parametrize("name", ["plain", "triton"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_and_inf_stay_non_finite(name, bad):
    x = draw(2, 64)
    x[0, 5] = bad
    with form(name):
        assert dequantized(to_fp8(x)).isfinite().all(1).tolist() == [False, True]


@pytest.mark.parametrize("width", [40, 4096, 40000])
def test_to_fp8_matches_plain(width):
    x = draw(3, width).to(HALF)
    with form("triton"):
        assert_rounded_as_plain(to_fp8(x), x)


@pytest.mark.parametrize("made_by", ["gate", "norm", "sandwich"])
def test_kernels_attach_fp8_copies_of_outputs_and_gradients(made_by):
    x, weight, seen = draw(5, 2400).to(HALF).requires_grad_(), draw(2400).to(HALF), []
    source = x.clone()
    source.register_hook(lambda gradient: seen.append((pop_fp8(gradient), gradient)))
    with form("triton"):
        update = Update(source, weight if made_by == "sandwich" else None)
        y = gate(source, fp8=True) if made_by == "gate" else add_norm(x, update, weight, 1e-6, fp8=True)[1]
        assert_rounded_as_plain(pop_fp8(y), y)
        backward([y], [draw(*y.shape).to(HALF)])
    assert_rounded_as_plain(*seen[0])


def results(weight, rank, spans, dropout=0.0, size=1.0):
    a, b = draw(rank * len(spans), 192) / 16, draw(sum(stop - start for start, stop in spans), rank) / 8 * size
    a.grad, b.grad = torch.zeros_like(a), torch.zeros_like(b)
    mask = Dropout(rng_state(3, dropout).to(DEVICE), 2) if dropout else None
    x = draw(37, 192).to(HALF).requires_grad_()
    y = linear(x, weight, draw(400).to(HALF), Adapter(a.requires_grad_(), b, spans, 2.0, mask) if spans else None)
    backward([y], [draw(37, 400).to(HALF)])
    return [y, x.grad, a.grad, b.grad] if spans else [y, x.grad]


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize(
    ("rank", "spans"), [(16, ((0, 320), (320, 400))), (5, ((320, 400),)), (80, ((0, 7), (9, 400))), (16, ())]
)
def test_matmuls_are_within_fp8_rounding_and_triton_matches_plain(rank, spans, dropout):
    matrix = draw(400, 192) / 16

    def weight():
        return Fp8Weight.of([matrix], HALF, PADDING if 0 < rank * len(spans) <= PADDING else 0, fp8_inputs=True)

    truths, plains = results(Dense(matrix.to(HALF)), rank, spans, dropout), results(weight(), rank, spans, dropout)
    with form("triton"):
        ours = results(weight(), rank, spans, dropout)
    for index, (truth, plain, mine) in enumerate(zip(truths, plains, ours, strict=True)):
        # The adapter's gradients come from 16-bit x and dy, so they have no FP8 rounding error.
        assert error(plain, truth) <= (1.5 * ROUNDING if index < 2 else 0)
        assert error(mine, plain) < ROUNDING / 3


@pytest.mark.parametrize("name", ["plain", "triton"])
def test_a_folded_adapter_that_overflows_fp8_is_never_silently_clipped(name):
    weight = Fp8Weight.of([draw(400, 192) / 16], HALF, PADDING, fp8_inputs=True)
    with form(name):
        assert results(weight, 4, ((0, 400),), size=20)[0].isfinite().all()
        assert not results(weight, 4, ((0, 400),), size=200)[0].isfinite().all()


@pytest.mark.parametrize(("size", "outlier"), [(1e-4, 1), (0.02, 1), (0.02, 2000), (30, 1)])
def test_weights_keep_three_mantissa_bits_and_never_saturate(size, outlier):
    matrix = draw(256, 256) * size
    matrix[0, 0] = size * outlier
    rounded = Fp8Weight.of([matrix], torch.float32).materialize()
    assert error(rounded[1:], matrix[1:]) < 1.1 * ROUNDING
    assert rounded[0, 0].item() == pytest.approx(size * outlier, rel=2**-4)


def test_a_trained_layer_is_within_fp8_rounding_and_its_gradient_is_not_rounded():
    def results(fp8):
        matrix = draw(400, 192) * torch.logspace(-4, -1, 400, device=DEVICE)[:, None]
        weight, x = TrainableMatrix(matrix.to(HALF), torch.zeros_like(matrix)), draw(37, 192).to(HALF).requires_grad_()
        y = trainable_linear(weight, draw(400).to(HALF) / 16, x, fp8=fp8)
        backward([y], [draw(37, 400).to(HALF)])
        return y, x.grad, weight.gradient

    truths, plains = results(False), results(True)
    with form("triton"):
        ours = results(True)
    for index, (truth, plain, mine) in enumerate(zip(truths, plains, ours, strict=True)):
        assert ROUNDING < error(plain, truth) < 1.5 * ROUNDING if index < 2 else torch.equal(plain, truth)
        assert error(mine, plain) < ROUNDING / 3


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("bending", [{}, {"scale": 0.5, "cap": 3.0}])
@pytest.mark.parametrize(("vocabulary", "block"), [(272, 128), pytest.param(40000, 16384, marks=pytest.mark.gpu)])
def test_the_head_in_fp8_keeps_the_gradient_of_any_target(monkeypatch, vocabulary, block, bending, trained):
    """The operands and the logits are exact, so that all the error is that of the probabilities."""
    monkeypatch.setattr("strop.kernels.loss._FP8_BLOCK", block)
    weight, hidden = (draw(rows, 64).round().clamp(-1, 1).to(HALF) / 2 for rows in (vocabulary, 12))
    targets = torch.arange(12, device=DEVICE) * (vocabulary - 1) // 11
    hidden[:4] = 2 * weight[targets[:4]]  # whose targets are far likelier than any other token

    def results(fp8, dtype=HALF):
        head = Head(weight.to(dtype), gradient=torch.zeros_like(weight.float()) if trained else None, **bending)
        rows = hidden.to(dtype, copy=True)
        return *head_loss(rows, head.in_fp8() if fp8 else head, targets, 5, 16.0, 1 + draw(12) / 4), rows, head.gradient

    true_logprobs, true_correct, true_rows, true_gradient = results(False, torch.float32)
    assert true_correct[:4].all() and (bending or true_logprobs[:4].max() > -0.05)
    for name in ("plain", "triton"):
        with form(name):
            logprobs, correct, rows, gradient = results(True)
        torch.testing.assert_close(logprobs, true_logprobs, atol=8 * torch.finfo(HALF).eps, rtol=0.01)
        assert torch.equal(correct, true_correct)
        assert max(map(error, rows, true_rows)) < 2 * ROUNDING
        assert not trained or error(gradient, true_gradient) < ROUNDING / 2


def test_in_fp8_the_first_of_equal_logits_is_the_likeliest():
    weight = draw(80, 32).to(HALF)
    weight[70] = weight[10]
    with form("triton"):
        targets = torch.tensor([10, 70], device=DEVICE)
        assert head_loss(weight[targets], Head(weight).in_fp8(), targets, 4)[1].tolist() == [1, 0]
