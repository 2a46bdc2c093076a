from collections import Counter

import pytest
import torch
import transformers

from strop import RunError
from strop.generation.choice import Chooser, top_k
from strop.generation.draft import Draft
from strop.generation.request import Request, Rule


def chosen(logits, rule, temperature):
    drafts = [Draft(0, Request((0,), 1, temperature, seed)) for seed in range(len(logits))]
    chooser = Chooser(rule, not temperature, 1, logits.shape[1], logits.device)
    uniforms = torch.tensor([draft.uniform(1) for draft in drafts])
    tokens, logprobs = chooser(logits, torch.zeros(len(logits)), torch.full_like(uniforms, temperature), uniforms)
    for draft, token, logprob in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
        draft.add(token, logprob, rule)
    return drafts


@pytest.mark.parametrize(
    ("k", "top_p", "min_p"), [(0, 1, 0), (5, 1, 0), (0, 0.7, 0), (8, 0.8, 0), (99, 1, 0), (12, 0.95, 0.3)]
)
def test_tokens_are_drawn_as_transformers_weighs_them(k, top_p, min_p):
    torch.manual_seed(0)
    logits, count = 2 * torch.randn(1, 16), 4000
    drafts = chosen(logits.expand(count, -1), Rule(k, top_p, (), min_p=min_p), 1.6)
    warpers = [transformers.TemperatureLogitsWarper(1.6), transformers.TopKLogitsWarper(k or 16)]
    warpers += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    shares = transformers.LogitsProcessorList(warpers)(None, logits).softmax(1)
    drawn = Counter(draft.tokens[0] for draft in drafts)
    for token, share in enumerate(shares[0].tolist()):
        assert abs(drawn[token] - count * share) <= 4 * (count * share * (1 - share)) ** 0.5
    assert drafts[0].logprobs == pytest.approx([logits.log_softmax(1)[0, drafts[0].tokens[0]].item()])


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_give_no_answer(temperature, value):
    with pytest.raises(RunError, match="not finite"):
        chosen(torch.tensor([[1.0, value, 0.0]]), Rule(2, 0.9, ()), temperature)


@pytest.mark.parametrize("width", [640, 1280, 1281])
def test_top_k_by_blocks_is_top_k(width):
    scores = torch.randn(50, width, generator=torch.Generator().manual_seed(width))
    scores[0, 130:140] += 10  # all in one block
    assert all(map(torch.equal, top_k(scores, 5), scores.topk(5)))


@pytest.mark.parametrize(("k", "top_p"), [(0, 1), (1, 1), (20, 0.5), (0, 0.5)])
def test_beside_sampled_rows_a_greedy_one_takes_the_first_of_tied_tokens(k, top_p):
    logits, zeros = torch.randint(40, (64, 300), generator=torch.Generator().manual_seed(0)).float(), torch.zeros(64)
    tokens, _ = Chooser(Rule(k, top_p, ()), False, 1, 300, logits.device)(logits, zeros, zeros, zeros + 0.9)
    assert tokens.equal(logits.argmax(1))
