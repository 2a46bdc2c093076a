from unittest import mock

import pytest
import torch
from forms import DEVICE, HALF, draw, layout

from strop.kernels.attention import Layout, attend
from strop.kernels.launch import form
from strop.kernels.reel import Reel, by_lengths
from strop.models.recompute import backward
from strop.training.graphs import on_capture_stream


@pytest.fixture
def calls(monkeypatch):
    """What is asked of CUDA graphs, in order."""
    graphs = mock.Mock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs)
    return lambda: [call[0] for call in graphs.mock_calls]


def test_a_gap_is_filled_at_each_replay_with_its_lengths(calls):
    reel, x, seen = Reel(None), torch.zeros(3, 4), []
    with reel.recording():
        by_lengths(lambda lengths, part: seen.append(calls()[-1]) or part.add_(sum(lengths)), (), x.T[1:, 2])
    assert calls() == ["capture_begin", "capture_end"] * 2 and not seen
    reel.replay((2, 3))
    reel.replay((1,))
    assert calls()[4:] == ["replay"] * 4 and seen == ["replay"] * 2
    assert x.tolist() == [[0] * 4, [0] * 4, [0, 6, 6, 6]]


def test_a_failed_recording_is_closed(calls):
    with pytest.raises(MemoryError), Reel(None).recording():
        raise MemoryError
    by_lengths(lambda _, x: x.add_(1), (), x := torch.zeros(()))
    assert calls() == ["capture_begin", "capture_end"] and x == 1


def wide(tokens):
    return [draw(tokens, n, 512, seed=seed).to(HALF).requires_grad_() for seed, n in enumerate([2, 1, 1])]


def both_ways(inputs, where):
    out = attend(*inputs, where, None, 0.05)
    backward([out], [out.data.clone()])
    return [out.data, *(x.grad for x in inputs)]


def test_strips_cover_a_graphs_filler():
    with form("triton"):
        whole = layout([9, 5, 1, 1, 1])
        told = both_ways(wide(17), Layout(whole.starts, whole.ends, "triton", (9, 5)))
        assert all(map(torch.equal, told, both_ways(wide(17), whole)))


@pytest.mark.gpu
def test_one_recording_of_wide_heads_serves_any_packing():
    inputs, reel = wide(1280), Reel(torch.cuda.graph_pool_handle())
    starts = torch.zeros(1280, dtype=torch.int32, device=DEVICE)
    with form("triton"):
        with on_capture_stream():
            both_ways(wide(1280), layout([1280]))
            with reel.recording():
                results = both_ways(inputs, Layout(starts, starts, "triton"))
        for lengths in ((700, 580), (1280,), (3, 600, 677)):
            starts.copy_(layout(lengths).starts)
            reel.replay(lengths)
            assert all(map(torch.equal, results, both_ways(wide(1280), layout(lengths))))
