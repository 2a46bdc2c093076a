import forms
import pytest
import torch

from strop.kernels.launch import form
from strop.kernels.sampling import draw, token_logprobs


def on_device(*values):
    return torch.tensor(values, device=forms.DEVICE)


@pytest.mark.parametrize("name", ["plain", "triton"])
@pytest.mark.parametrize("width", [5, 5000])
def test_the_token_is_where_the_running_sum_passes_the_uniform_number(name, width):
    logits = 2 * forms.draw(24, width + 3)[:, :width]
    logits[::2, : width // 2] = logits[:, -1] = -torch.inf
    temperatures, uniforms = (torch.linspace(*ends, 24, device=forms.DEVICE) for ends in ((2, 0.3), (0, 1)))
    with form(name):
        tokens = draw(logits, temperatures, uniforms)[:, None]
    probs = (logits.double() / temperatures[:, None]).softmax(1)
    own, sums = (x.gather(1, tokens)[:, 0] for x in (probs, probs.cumsum(1)))
    assert ((own > 0) & (sums - own < uniforms + 1e-5) & (uniforms - 1e-5 < sums)).all()


@pytest.mark.parametrize("name", ["plain", "triton"])
def test_at_temperature_0_it_is_the_first_of_the_most_likely(name):
    logits = forms.draw(2, 7000)
    logits[0, [2500, 2600, 6000]] = logits[1, 6999] = 9
    with form(name):
        assert draw(logits.to(forms.HALF), on_device(0.0, 0.0), on_device(0.99, 0.0)).tolist() == [2500, 6999]


@pytest.mark.parametrize("temperatures", [None, (0.5, 1.0, 3.0)])
def test_log_probabilities(temperatures):
    def compute(dtype):
        logits = (3 * forms.draw(3, 5001))[:, :5000].to(dtype)
        return [token_logprobs(logits, on_device(0, 2048, 4999), temperatures and on_device(*temperatures))]

    forms.assert_as_exact_as_plain(compute)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_the_log_probability(value):
    logits = forms.draw(2, 5000)
    logits[:, 3000] = value
    with form("triton"):
        tokens = draw(logits, on_device(0.0, 1.0), on_device(0.0, 0.5))
        assert ((tokens >= 0) & (tokens < 5000)).all()
        assert not token_logprobs(logits, tokens).isfinite().any()
