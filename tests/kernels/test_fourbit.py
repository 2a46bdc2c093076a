import pytest
import torch
from forms import DEVICE, HALF, draw

from strop.kernels.fourbit import expand, expand_plain
from strop.kernels.launch import form
from strop.models.formats import pack


@pytest.mark.parametrize("name", ["nf4", "figquant", "figquant-classic"])
@pytest.mark.parametrize("shape", [(70, 384), (9, 72)])
def test_the_kernel_gives_the_same_bits_and_keeps_to_its_place(name, shape):
    packed = pack(draw(*shape), name)
    frame = torch.zeros(shape[0] + 64, shape[1] + 64, dtype=HALF, device=DEVICE)
    with form("triton"):
        expand(packed, frame[:-64, :-64])
    assert torch.equal(frame, torch.nn.functional.pad(expand_plain(packed).to(HALF), (0, 64, 0, 64)))
