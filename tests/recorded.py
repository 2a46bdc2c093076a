"""CUDA graphs without a GPU: a capture records operations and Triton launches, and a replay runs them again."""

from contextlib import nullcontext
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import InterpretedFunction

_LAUNCH = InterpretedFunction.run


class Graph(TorchDispatchMode):
    """As in a real capture, nothing is written, and no value can be read."""

    capturing = None

    def __init__(self, keep_graph):
        super().__init__()
        self.calls = []

    def capture_begin(self, *_, **__):
        Graph.capturing = self.__enter__()

    def capture_end(self):
        Graph.capturing = None
        self.__exit__(None, None, None)

    def instantiate(self):
        pass

    def replay(self):
        with torch.no_grad():
            for call in self.calls:
                call()

    def record(self, function, *args, **kwargs):
        with _disable_current_modes():
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.data, (args, kwargs))
        # Not to `self`: for each node, autograd puts back the mode that the backward pass began under.
        Graph.capturing.calls.append(partial(function, *args, **kwargs))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert not {torch.Tag.data_dependent_output} & set(op.tags), f"{op} waits for the GPU"
        if op.is_view or "empty" in op.__name__ or "unsafe_view" in op.__name__:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self.record(op, *args, **kwargs)
            written = [kwargs[x.name] for x in op._schema.arguments if x.is_out]
            return tuple(written) if written[1:] else (written or args)[0]
        outputs = op(*args, **kwargs)
        self.record(_into, tree_leaves(outputs), op, *args, **kwargs)
        return outputs


def _into(outputs, op, /, *args, **kwargs):
    for output, result in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=True):
        output.copy_(result)


def _launch(kernel, *args, **kwargs):
    if Graph.capturing:
        return Graph.capturing.record(_LAUNCH, kernel, *args, **kwargs)
    return _LAUNCH(kernel, *args, **kwargs)


def graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(InterpretedFunction, "run", _launch)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr("strop.kernels.piecewise._weak_alias", lambda x: x.data)
    monkeypatch.setattr("strop.kernels.piecewise._capture_stream", _Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", _Stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)


class _Stream:
    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass
