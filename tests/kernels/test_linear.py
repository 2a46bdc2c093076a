import pytest
import torch
from forms import DEVICE, assert_as_exact_as_plain, draw

from strop.kernels.adapter import Adapter
from strop.kernels.dropout import Dropout, noise_for
from strop.kernels.frozen import Dense, FourBit
from strop.kernels.linear import linear, margin_for
from strop.kernels.room import claim, roomy
from strop.models.formats import pack
from strop.models.recompute import backward


def in_room(x):
    result = roomy(x, x.shape[1])
    result.whole.fill_(torch.nan)
    return result.copy_(x)


def column_by_column(x):
    """As a gradient comes back through a transpose."""
    return x.T.contiguous().T


@pytest.mark.parametrize(
    ("rank", "spans"), [(16, ((0, 320), (320, 400))), (5, ((320, 400),)), (40, ((0, 7), (9, 400)))]
)
@pytest.mark.parametrize("lay", [torch.clone, in_room, column_by_column])
@pytest.mark.parametrize("stored", ["bf16", "nf4", "with dropout"])
def test_folded(rank, spans, lay, stored):
    assert check(rank, spans, lay, stored) == (None, None)


@pytest.mark.parametrize("stored", ["bf16", "with dropout"])
def test_ranks_too_many_to_fold(stored):
    check(150, ((0, 320), (320, 400)), torch.clone, stored)


def check(rank, spans, lay, stored):
    """Gives the room that was left unclaimed beside x and dy."""
    dropout = Dropout(noise_for(3, 0.5).to(DEVICE), 2) if stored == "with dropout" else None
    margin, matrix = margin_for(rank * len(spans)), draw(400, 192) / 16

    def compute(dtype):
        a, b = draw(rank * len(spans), 192) / 16, draw(sum(stop - start for start, stop in spans), rank) / 4
        a.grad, b.grad = torch.ones_like(a), torch.ones_like(b)
        weight = Dense(torch.nn.functional.pad(matrix, (0, margin, 0, margin), value=torch.nan).to(dtype), margin)
        if stored == "nf4":
            weight = FourBit(tuple(pack(part, "nf4") for part in matrix.split([320, 80])), dtype, margin)
        x, dy = (lay(draw(150, width).to(dtype)) for width in (192, 400))
        x = x.contiguous() if lay is column_by_column else x
        y = linear(x.requires_grad_(), weight, draw(400).to(dtype), Adapter(a.requires_grad_(), b, spans, 2.0, dropout))
        backward([y], [dy])
        compute.unclaimed = claim(x), claim(dy)
        return y, x.grad, a.grad, b.grad

    assert_as_exact_as_plain(compute)
    return compute.unclaimed
