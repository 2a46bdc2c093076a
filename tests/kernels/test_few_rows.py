import pytest
import torch
from forms import assert_as_exact_as_plain, draw

from strop.kernels.adapter import Adapter, write_margin
from strop.kernels.few_rows import linear_few_rows, suits_few_rows
from strop.kernels.launch import use_triton
from strop.kernels.linear import linear, linear_with_margin
from strop.models.storage import Storage


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize(
    ("weights", "inputs", "rank"),
    [("bf16", 4200, 5), ("nf4", 192, 40), ("figquant", 1152, 0), ("figquant-classic", 128, 2), ("fp8", 48, 3)],
)
def test_few_rows_give_what_the_layer_does(rows, weights, inputs, rank):
    def compute(dtype):
        x, parts = draw(rows, inputs + 8)[:, :inputs].to(dtype), list((draw(27, inputs) / 32).split([9, 8, 10]))
        adapter = Adapter(draw(2 * rank, inputs) / 32, draw(19, rank) / 8, ((0, 9), (17, 27)), 0.5) if rank else None
        weight = Storage(weights, dtype, x.device, fold=rows == 1).frozen(parts, adapter)
        assert suits_few_rows(rows, weight, adapter) == use_triton()
        assert not suits_few_rows(65, weight, adapter)
        with torch.no_grad():
            return [(linear_few_rows if use_triton() else linear)(x, weight, draw(27).to(dtype), adapter)]

    assert_as_exact_as_plain(compute)


@pytest.mark.parametrize(("rows", "rank"), [(2, 5), (40, 40), (257, 5)])
def test_a_margin_that_holds_the_adapter_gives_what_the_layer_does(rows, rank):
    def compute(dtype):
        x, bias = draw(rows, 72).to(dtype), draw(90).to(dtype)
        adapter = Adapter(draw(2 * rank, 72) / 8, draw(19, rank) / 8, ((0, 9), (80, 90)), 0.5)
        weight = Storage("bf16", dtype, x.device, fold=True).frozen([draw(90, 72) / 8], adapter)
        if not use_triton():
            return [linear(x, weight, bias, adapter)]
        write_margin(adapter, weight.stored, weight.margin)
        return [linear_with_margin(x, weight, bias)]

    assert_as_exact_as_plain(compute)
