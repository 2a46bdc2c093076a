"""One flipped sign changes all that follows it. So these tests use values for which every sum is exact."""

import pytest
import torch
from forms import DEVICE, HALF, assert_as_exact_as_plain, draw, layout, with_gradients

from strop.kernels import binary
from strop.kernels.binary import Binary, Prepared, byte
from strop.kernels.binary_block import Block, Setting, block_plain, block_tuned
from strop.kernels.launch import tuned
from strop.kernels.pointer import Scoring, draw_noise

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp2")  # of scores that are then masked


def exact_layer(outputs, inputs, seed):
    """Its scales are 0, or powers of two of either sign. Some weights are zero, and its gradients start at 1."""
    step = 2.0 ** -(inputs.bit_length() // 2)
    gain = torch.tensor(step * inputs**0.5)
    gain = next(x for x in (gain, gain.nextafter(gain * 2), gain.nextafter(gain / 2)) if x * inputs**-0.5 == step)
    multiples = torch.tensor([1, 1, 2, 1, -1, 1, 0], device=DEVICE).repeat(outputs)[:outputs]
    parts = draw(outputs, inputs, seed=seed).round(), gain * multiples, (draw(outputs, seed=seed) * 2).round() / 4
    for part in parts:
        part.requires_grad_().grad = torch.ones_like(part)
    return Binary(*parts)


def check(lengths, width, middle, heads, loudness):
    tokens, streams = sum(lengths), []
    slopes = torch.tensor([2.0 ** (2 - head % 8) for head in range(heads)], device=DEVICE).flip(0)
    key, loud = torch.tensor(5, device=DEVICE), torch.tensor(loudness, device=DEVICE)
    noise = draw_noise(key, loud, torch.arange(tokens, device=DEVICE) % 7, layout(lengths).starts)
    setting = Setting(layout(lengths), Scoring(slopes, 0.125, 0.1), noise, 1e-6)

    def compute(dtype):
        sizes = (3 * width, width), (width, width), (2 * middle, width), (width, middle)
        block = Block(*(exact_layer(*size, seed) for seed, size in enumerate(sizes)))
        stream = ((draw(tokens, width) * 4).round() / 4).to(dtype).requires_grad_()
        if tuned():
            prepared = Block(*(Prepared(layer, dtype) for layer in block))
            for layer in prepared:
                layer.refresh()
            out, signs = block_tuned(stream, None, prepared, setting, 2)
            assert torch.equal(signs.float(), torch.where(out >= 0, 1.0, -1.0))
        else:
            out = block_plain(stream, block, setting.plain_attention(2), heads, setting.eps)
        streams.append(out)
        leaves = [stream, *(x for layer in block for x in vars(layer).values())]
        _, d_stream, *sums = with_gradients([out * 0.3], leaves)  # a gradient that comes rounded, as in a model
        return [d_stream, *(each - 1 for each in sums)]

    assert_as_exact_as_plain(compute)
    assert torch.equal(*streams[1:])


@pytest.mark.parametrize(
    ("lengths", "width", "middle", "heads", "hopper"), [([100, 37], 64, 192, 2, False), ([30], 192, 64, 3, True)]
)
def test_the_same_stream_and_gradients(monkeypatch, lengths, width, middle, heads, hopper):
    if DEVICE == "cpu":
        monkeypatch.setattr(binary, "hopper", lambda: hopper)
    check(lengths, width, middle, heads, loudness=float(DEVICE == "cpu"))  # a card's logarithm may turn a near tie


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[2048, 2048], [700, 1, 1303]])
def test_at_full_size(lengths):
    check(lengths, 1536, 1536, 24, loudness=0.0)


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [1536, 8192])
def test_the_largest_sums_are_exact(inputs):
    weight = torch.where(torch.arange(inputs) < inputs - torch.arange(256)[:, None], 1.0, -1.0).to(DEVICE)
    sums = weight.sum(1)
    layer = Prepared(Binary(weight, torch.full_like(sums, inputs**0.5), sums), HALF)
    layer.refresh()
    x, stream = torch.ones(128, inputs, device=DEVICE).to(byte()), weight.new_zeros(128, 256, dtype=HALF)
    assert layer.onto_stream(x, stream)[0].abs().max() < 0.01
