"""The scheduler's steps on the device: the cache itself, and a CUDA graph for each size of decode step."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from strop.generation.capacity import Capacity
from strop.generation.choice import Chooser
from strop.generation.request import Rule
from strop.generation.scheduler import Step
from strop.images.image import image_spans, mrope_positions
from strop.kernels.launch import cdiv, compiling, next_power_of_2, pinned, round_up, send
from strop.kernels.paged import PAGE, RECURRENT, Cache, PagedBatch
from strop.kernels.piecewise import PiecewiseGraph, on_capture_stream
from strop.models.language import LanguageModel

_PREFILL_SIZES = (1, 16, 32, 64, 128)  # that may have kernels of their own


class Runner:
    def __init__(self, model: LanguageModel, capacity: Capacity, graphs: bool) -> None:
        self.model, self.capacity, self._with_graphs, device = model, capacity, graphs, model.device
        self._windows, columns = list(capacity.pages), round_up(cdiv(capacity.longest, PAGE), 16)
        self._tables = torch.zeros(len(self._windows), capacity.rows + 1, columns, dtype=torch.int32, device=device)
        self._caches = {
            layer: Cache(
                window,
                self._tables[self._windows.index(window)],
                tuple(torch.empty(capacity.pages[window] + 1, *shape, dtype=x, device=device) for shape, x in page),
            )
            for layer, (window, page) in model.cache_specs.items()
        }
        self._latest = torch.zeros(capacity.rows + 1, dtype=torch.int64, device=device)  # each slot's token
        # What the graphs read, in one tensor so that a step copies once. It has a column for each row of the step.
        self._inputs = torch.zeros(5, round_up(capacity.rows, 16), dtype=torch.int32, device=device)
        self._slots, self._positions, *sampling, self._mrope = self._inputs
        self._temperatures, self._uniforms = (x.view(torch.float32) for x in sampling)
        self._graphs: dict[int, tuple[PiecewiseGraph, Tensor]] = {}
        self.set_rule(Rule(0, 1.0, ()), True)

    def set_rule(self, rule: Rule, greedy: bool) -> None:
        """Choose tokens by this rule from now on. The graphs hold the rule, so another one needs new graphs."""
        if not self._graphs or (self._choose.rule, self._choose.greedy) != (rule, greedy):
            self._choose: Chooser = Chooser(rule, greedy, len(self._latest), self.model.vocab_size, self.model.device)
            self._graphs, self._pool = {}, torch.cuda.graph_pool_handle() if self._with_graphs else None

    def compile(self) -> None:
        """Compile all kernels side by side, with batches that are all padding."""
        with compiling():
            for rows in {self._padded(count) for count in range(1, self.capacity.rows + 1)}:
                self._decode(rows, (1,) * rows)
            for tokens in _PREFILL_SIZES:
                zeros = self._inputs.new_zeros(tokens)
                self.model.logits(zeros.long(), PagedBatch(self._caches, zeros, zeros, (tokens,), (tokens,)))

    def __call__(self, step: Step) -> Callable[[], list[list[float]]]:
        """Start the step. What this returns waits for it, and gives its tokens and their log-probabilities."""
        self._load(step)
        self._copy_states(step.before)
        chosen = self._prefill(step) if step.runs else self._replay(step)
        self._copy_states(step.after)
        on_host = chosen[:, : len(step.slots)].to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if chosen.is_cuda else None

        def wait() -> list[list[float]]:
            if done:
                done.synchronize()
            return on_host.tolist()

        return wait

    def _load(self, step: Step) -> None:
        device, count = self.model.device, len(step.slots)
        if step.entries:
            entries = [(self._windows.index(window), *place, page) for (window, *place), page in step.entries.items()]
            *places, pages = send(np.array(entries, np.int32), device).T
            self._tables[tuple(places)] = pages
        inputs, drafts = np.zeros(self._inputs.shape, np.int32), step.drafts
        slots, positions, *sampling, mrope = inputs[:, :count]
        slots[:] = [slot if draft else 0 for slot, draft in zip(step.slots, drafts, strict=True)]
        positions[:] = np.array(step.stops) - 1
        if self.model.mrope:
            mrope[:] = positions + [draft.mrope_shift if draft else 0 for draft in drafts]
        if not self._choose.greedy:
            temperatures, uniforms = (x.view(np.float32) for x in sampling)
            temperatures[:] = [draft.request.temperature if draft else 0 for draft in drafts]
            uniforms[:] = [draft.uniform(stop) if draft else 0 for draft, stop in zip(drafts, step.stops, strict=True)]
        self._inputs.copy_(pinned(inputs, device), non_blocking=True)

    def _copy_states(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            sources, targets = send(np.array(pairs), self.model.device).T
            for states in chain.from_iterable(x.tensors for x in self._caches.values() if x.window == RECURRENT):
                states[targets] = states[sources]

    def _prefill(self, step: Step) -> Tensor:
        model, device, runs = self.model, self.model.device, [run.ids[run.start :] for run in step.runs]
        lengths, images = tuple(map(len, runs)), None
        slots = np.repeat(np.array(step.slots, np.int32), lengths)
        ranges = [np.arange(stop - n, stop, dtype=np.int32) for stop, n in zip(step.stops, lengths, strict=True)]
        positions = np.concatenate(ranges)
        batch = PagedBatch(self._caches, send(slots, device), send(positions, device), lengths, (*step.stops,))
        if model.tower and any(run.images for run in step.runs):
            images = model.tower(step.runs)
            if model.mrope:
                batch = replace(batch, mrope=send(mrope_positions(step.runs), device))
            if model.two_way_images:
                ahead = image_spans(step.runs)[1] - np.arange(len(positions), dtype=np.int32)
                batch = replace(batch, lasts=send(positions + ahead, device))
        for slot, draft in zip(step.slots, step.drafts, strict=True):
            if draft:
                self._choose.begin(slot, draft.ids)
        return self._chosen(model.logits(send(np.concatenate(runs, dtype=np.int64), device), batch, images))

    def _replay(self, step: Step) -> Tensor:
        if not self._with_graphs:
            return self._decode(len(step.slots), tuple(step.stops))
        if (rows := self._padded(len(step.slots))) in self._graphs:
            graph, chosen = self._graphs[rows]
            graph.replay(None)
            return chosen
        with on_capture_stream():
            # The step itself runs eagerly, with any first-call set-up that a graph cannot record. Capture runs nothing.
            chosen, graph = self._decode(rows, ()), PiecewiseGraph(self._pool)
            with graph.capturing():
                self._graphs[rows] = graph, self._decode(rows, ())
        return chosen

    def _padded(self, rows: int) -> int:
        return min(next_power_of_2(rows), round_up(rows, 128), self.capacity.rows)

    def _decode(self, rows: int, stops: tuple[int, ...]) -> Tensor:
        slots, positions = self._slots[:rows], self._positions[:rows]
        mrope = self._mrope[None, :rows] if self.model.mrope else None
        batch = PagedBatch(self._caches, slots, positions, (), stops, mrope)
        return self._chosen(self.model.logits(self._latest[slots], batch))

    def _chosen(self, logits: Tensor) -> Tensor:
        """[2, rows]: the tokens and their log-probabilities, in fp32, which holds any token exactly."""
        slots, temperatures, uniforms = (x[: len(logits)] for x in (self._slots, self._temperatures, self._uniforms))
        tokens, logprobs = self._choose(logits, slots, temperatures, uniforms)
        self._latest[slots] = tokens
        return torch.stack([tokens.float(), logprobs])
