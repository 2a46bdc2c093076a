import pytest
import torch
from forms import DEVICE, assert_as_exact_as_plain, draw

from strop.kernels.loss import head_loss


@pytest.mark.parametrize("vocabulary", [257, 40000])
def test_both_forms(vocabulary):
    head = draw(vocabulary, 32) / 2
    targets = torch.arange(11, device=DEVICE) * (vocabulary - 1) // 10
    targets[3:6] = (draw(11, 32) @ head.T).argmax(1)[3:6]

    def compute(dtype):
        hidden = draw(11, 32).to(dtype)
        return [*head_loss(hidden, head.to(dtype), targets, 0.5, 4), hidden]

    assert_as_exact_as_plain(compute)


def test_the_plain_form_is_cross_entropy():
    hidden, head, targets = draw(11, 32).requires_grad_(), draw(50, 32), torch.arange(11, device=DEVICE)
    loss = torch.nn.functional.cross_entropy(hidden @ head.T, targets, reduction="sum")
    (0.5 * loss).backward()
    rows = hidden.detach().clone()
    right = ((rows @ head.T).argmax(1) == targets).sum().item()
    assert head_loss(rows, head, targets, None, 4).tolist() == pytest.approx([loss.item(), right])
    assert torch.equal(rows, hidden)
    head_loss(rows, head, targets, 0.5, 4)
    torch.testing.assert_close(rows, hidden.grad)
