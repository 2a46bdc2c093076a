"""What holds for every format."""

import pytest
import torch

from strop.kernels.fourbit import expand_plain
from strop.models import nf4
from strop.models.formats import FORMATS, pack

pytestmark = pytest.mark.parametrize("name", FORMATS)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def restored(weight, name):
    return expand_plain(pack(weight, name))


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_type_and_size_comes_back_close(name, seed):
    rows, columns = [(1, 1), (1, 63), (7, 13), (65, 1), (130, 127), (2100, 9)][seed % 6]
    dtype = [torch.bfloat16, torch.float16, torch.float32, torch.float64][seed % 4]
    weight = (normal(rows, columns, seed=seed) * 10.0 ** (seed % 5 - 3)).to(dtype)
    result = restored(weight, name)
    assert result.shape == weight.shape
    assert (result - weight).norm() < 0.12 * weight.double().norm()


def test_slices_and_layout_change_nothing(name, monkeypatch):
    weight = normal(97, 101)
    whole = restored(weight, name)
    monkeypatch.setattr(nf4, "SLICE", 1024)
    assert torch.equal(restored(weight, name), whole)
    assert torch.equal(restored(weight.T.contiguous().T, name), whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_weight_is_left_alone(name, dtype):
    weight = torch.nn.Parameter(normal(8, 128).to(dtype))
    assert not restored(weight, name).requires_grad
    assert torch.equal(weight, normal(8, 128).to(dtype))


def test_zeros_stay_zeros(name):
    assert not restored(torch.zeros(4, 128), name).any()
    weight = normal(64, 256) * (normal(64, 256, seed=1) > 0)
    weight[:40] = 0
    result = restored(weight, name)
    assert not result[weight == 0].any()
    assert (result - weight).norm() < 0.12 * weight.norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_weight_is_not_hidden(name, bad):
    weight = normal(8, 128)
    weight[3, 5] = bad
    assert not restored(weight, name)[3, 5].isfinite()


def test_the_host_reads_no_value(name):
    # A meta tensor has no values, so whatever would make the host wait for a card fails here.
    assert pack(torch.empty(256, 192, device="meta"), name).indices.shape == (256 * 96,)


@pytest.mark.gpu
def test_the_host_never_waits_for_the_card(name):
    weight = normal(512, 576).bfloat16().cuda()
    first = pack(weight, name)  # also copies the constants over
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = pack(weight, name)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(expand_plain(first), expand_plain(second))
