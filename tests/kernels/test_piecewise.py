import gc
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from forms import HALF, draw, layout

from strop.kernels.attention import attend
from strop.kernels.launch import form
from strop.kernels.layout import Layout
from strop.kernels.piecewise import PiecewiseGraph, call_eagerly, on_capture_stream
from strop.models.recompute import backward


@pytest.fixture
def calls(monkeypatch):
    """The methods called on CUDA graphs, in order."""
    graphs = mock.Mock()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda keep_graph: graphs)
    return lambda: [call[0] for call in graphs.mock_calls if call[0] != "instantiate"]


def test_an_eager_call_runs_at_each_replay_with_its_lengths(calls):
    graph, x, seen = PiecewiseGraph(None), torch.zeros(3, 4), []
    with graph.capturing():
        call_eagerly(lambda lengths, part: seen.append(calls()[-1]) or part.add_(sum(lengths)), (), x.T[1:, 2])
    assert calls() == ["capture_begin", "capture_end"] * 2 and not seen
    graph.replay((2, 3))
    graph.replay((1,))
    assert calls()[4:] == ["replay"] * 4 and seen == ["replay"] * 2
    assert x.tolist() == [[0] * 4, [0] * 4, [0, 6, 6, 6]]


def test_no_garbage_is_collected_during_a_capture(calls):
    with PiecewiseGraph(None).capturing():
        assert not gc.isenabled()
    assert gc.isenabled()


def test_a_failed_capture_is_ended(calls):
    with pytest.raises(MemoryError), PiecewiseGraph(None).capturing():
        raise MemoryError
    call_eagerly(lambda _, x: x.add_(1), (), x := torch.zeros(()))
    assert calls() == ["capture_begin", "capture_end"] and x == 1 and gc.isenabled()


def test_work_on_the_capture_stream_is_waited_for_even_if_it_fails(monkeypatch):
    capture, current = mock.Mock(), mock.Mock()
    monkeypatch.setattr("strop.kernels.piecewise._capture_stream", lambda: capture)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    with pytest.raises(torch.OutOfMemoryError), on_capture_stream():
        raise torch.OutOfMemoryError
    current.wait_stream.assert_called_once_with(capture)


def qkv_512(tokens):
    return [draw(tokens, n, 512, seed=seed).to(HALF).requires_grad_() for seed, n in enumerate([2, 1, 1])]


def forward_backward(inputs, boundaries):
    out = attend(*inputs, boundaries, None, 0.05)
    backward([out], [out.data.clone()])
    return [out.data, *(x.grad for x in inputs)]


@pytest.mark.gpu
def test_one_capture_of_chunked_attention_serves_any_layout():
    inputs, graph = qkv_512(1280), PiecewiseGraph(torch.cuda.graph_pool_handle())
    with form("triton"):
        with on_capture_stream():
            forward_backward(qkv_512(1280), layout([1280]))
            with graph.capturing():
                results = forward_backward(inputs, Layout("triton", layout([1280]).table))
        for each in (layout([700, 580]), layout([1280]), layout([600, 3, 677], depths=[0, 400, 150])):
            graph.replay(each)
            assert all(map(torch.equal, results, forward_backward(qkv_512(1280), each)))
