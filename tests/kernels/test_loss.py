import pytest
import torch
from forms import DEVICE, assert_as_exact_as_plain, draw

from strop.kernels.loss import Head, head_loss


@pytest.mark.parametrize("vocabulary", [257, 40000])
@pytest.mark.parametrize("bending", [{}, {"scale": 0.5, "cap": 3.0}])
def test_both_forms(vocabulary, bending):
    head = draw(vocabulary, 32) / 2
    targets = torch.arange(11, device=DEVICE) * (vocabulary - 1) // 10
    targets[3:6] = (draw(11, 32) @ head.T).argmax(1)[3:6]

    def compute(dtype):
        hidden = draw(11, 32).to(dtype)
        return [*head_loss(hidden, Head(head.to(dtype), **bending), targets, 0.5, 4), hidden]

    assert_as_exact_as_plain(compute)


@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.25, None), (2.0, 5.0)])
def test_the_plain_form_is_cross_entropy(scale, cap):
    hidden, targets = draw(11, 32).requires_grad_(), torch.arange(11, device=DEVICE)
    weight, bias = (draw(50, 32) / 4).requires_grad_(), draw(50).requires_grad_()
    head = Head(weight.data, bias.data, scale, cap, torch.zeros_like(weight), torch.zeros_like(bias))
    logits = scale * (hidden @ weight.T + bias)
    loss = torch.nn.functional.cross_entropy(cap * (logits / cap).tanh() if cap else logits, targets, reduction="sum")
    (0.5 * loss).backward()
    rows, right = hidden.detach().clone(), (logits.argmax(1) == targets).sum().item()
    assert head_loss(rows, head, targets, None, 4).tolist() == pytest.approx([loss.item(), right])
    assert torch.equal(rows, hidden)
    head_loss(rows, head, targets, 0.5, 4)
    torch.testing.assert_close((rows, head.gradient, head.bias_gradient), (hidden.grad, weight.grad, bias.grad))
