"""The one generator, of chat, predict, eval, distill and GRPO. It runs any `LanguageModel`, a trainer's too."""

import gc
import logging
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from strop.generation.capacity import LIMITS, Capacity, wanted, within
from strop.generation.choice import Chooser
from strop.generation.draft import Draft
from strop.generation.pages import Pool
from strop.generation.request import Completion, Request, Rule
from strop.generation.runner import Runner
from strop.generation.scheduler import Scheduler, Step
from strop.images.image import Segment
from strop.job import Plan, UserError
from strop.kernels.attention import WITHOUT_CUDNN
from strop.kernels.launch import form, next_power_of_2
from strop.models.language import LanguageModel
from strop.runtime.hardware import CONTEXT_BYTES, detect_hardware, is_out_of_memory

log = logging.getLogger("strop")
_BATCH_TOKENS = 2**15  # of prompts and answers in one call of a model's own `generate`
_Add = Callable[[Draft, int, float], None]
_Listener = Callable[[int, int], None]


def _ignore(index: int, token: int) -> None:
    pass


class Generator:
    """Its cache and graphs last from call to call, and read the weights where they are, so they follow training."""

    def __init__(
        self, model: LanguageModel, plan: Plan = Plan(), keep_prefixes: bool = False, lengths: Sequence[int] = ()
    ) -> None:
        """With `keep_prefixes`, a call reuses the keys and values of earlier ones, until `forget`.

        With `lengths`, the cache is made for sequences of those lengths, so no call's rounding depends on another's.
        """
        self.model, self._memory, self._keep_prefixes = model, plan.memory_bytes, keep_prefixes
        self._lengths, self._compiled = list(lengths), False
        hardware = detect_hardware()
        self._triton = hardware.uses_triton(model.dtype) and not plan.eager
        self._graphs = self._triton and hardware.modern and model.capturable
        self._rows, self._prefill = LIMITS[model.device.type]
        self._share = 0.9  # of the free memory, which the cache and a step may take
        self._runner: Runner | None = None
        self._wanted: Capacity | None = None  # what the runner was made for
        self._pools: dict[int, Pool] | None = None

    def __call__(self, requests: Sequence[Request], rule: Rule, on_token: _Listener = _ignore) -> list[Completion]:
        found: dict[int, Completion] = {}
        self.stream(requests, rule, found.__setitem__, on_token)
        return [found[index] for index in range(len(requests))]

    def stream(
        self,
        requests: Sequence[Request],
        rule: Rule,
        on_end: Callable[[int, Completion], None],
        on_token: _Listener = _ignore,
    ) -> None:
        """`on_token` and `on_end` are called with the index of a request, as its answer grows and ends."""
        pending = {index: Draft(index, request) for index, request in enumerate(requests)}
        if any(request.images for request in requests):
            self._expect_images(requests)

        def add(draft: Draft, token: int, logprob: float) -> None:
            if not draft.completion:
                draft.add(token, logprob, rule)
                on_token(draft.index, token)
                if draft.completion:
                    del pending[draft.index]
                    on_end(draft.index, draft.completion)

        with (
            torch.no_grad(),
            sdpa_kernel(WITHOUT_CUDNN),
            form("triton" if self._triton else "plain"),
            self.model.generating(),
        ):
            while pending:
                try:
                    for batch in self._batches([x for x in pending.values() if not self._is_paged(x.request)]):
                        self._with_own_cache(batch, rule, add)
                    if pending:
                        self._paged(pending.values(), rule, add)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    if self._rows == 1:
                        raise torch.OutOfMemoryError(str(error)) from error
                else:
                    continue
                self._shrink(len(requests))  # outside the handler, whose traceback holds the cache

    def forget(self) -> None:
        """Drop the cached prefixes, as the weights have changed."""
        self._pools = None

    def release(self) -> bool:
        """Give up the cache and the graphs until the next call. False if there were none."""
        held, self._runner, self._pools = self._runner is not None, None, None
        if held and self.model.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
        return held

    def _is_paged(self, request: Request) -> bool:
        return request.longest <= self.model.max_paged and (self.model.paged_images or not request.images)

    def _expect_images(self, requests: Sequence[Request]) -> None:
        if not (tower := self.model.tower):
            raise UserError("The prompts have images, and the model has no vision tower. Give one that has.")
        _ = tower.module  # before the cache takes the free memory
        tower.stop_dropout()
        order = (lambda each: each.prompt) if self.model.paged_images else (lambda each: -len(each.prompt))
        tower.expect(Segment(np.array(each.prompt), each.images) for each in sorted(requests, key=order))
        if self.model.two_way_images:
            self._prefill = max(self._prefill, *(image.tokens for each in requests for image in each.images))

    def _shrink(self, requests: int) -> None:
        self._rows, self._prefill = max(min(self._rows, requests) // 2, 1), max(self._prefill // 2, 1)
        self._runner, self._share = None, self._share * 0.75
        log.warning("Memory ran out. Going on with %d answers at a time.", self._rows)
        gc.collect()
        torch.cuda.empty_cache()

    def _runner_for(self, lengths: list[int]) -> Runner:
        if self._lengths:
            lengths = self._lengths
        elif self._keep_prefixes:  # with room for a conversation to grow
            lengths = [next_power_of_2(2 * length) for length in lengths]
        ideal = wanted(self.model, lengths, self._rows, self._prefill)
        if not (self._runner and self._wanted and self._wanted.covers(ideal)):
            self._runner = self._pools = None
            capacity = within(self._free_bytes(), self.model, lengths, self._rows, self._prefill)
            self._runner, self._wanted = Runner(self.model, capacity, self._graphs), ideal
            if self._triton and self.model.device.type == "cuda" and not self._compiled:
                self._runner.compile()
                self._compiled = bool(self._lengths)
        return self._runner

    def _paged(self, drafts: Collection[Draft], rule: Rule, add: _Add) -> None:
        runner = self._runner_for([draft.request.longest for draft in drafts])
        runner.set_rule(rule, not any(draft.request.temperature for draft in drafts))
        # A call that is interrupted leaves its pools in no state to be used again.
        pools, self._pools = self._pools or {key: Pool(n) for key, n in runner.capacity.pages.items()}, None
        scheduler = Scheduler(drafts, runner.capacity, pools, self.model.two_way_images)
        running: tuple[Step, Callable[[], list[list[float]]]] | None = None
        while (step := scheduler.next_step()) or running:
            latest, running = running, (step, runner(step)) if step else None
            if latest:
                for draft, token, logprob in zip(latest[0].drafts, *latest[1](), strict=True):
                    if draft:
                        add(draft, int(token), logprob)
        self._pools = pools if self._keep_prefixes else None

    def _free_bytes(self) -> int:
        hardware = detect_hardware()
        memory = min(hardware.memory, self._memory or hardware.memory)
        torch.cuda.empty_cache()  # what stays reserved includes the pools of a trainer's graphs
        free = memory - CONTEXT_BYTES - torch.cuda.memory_reserved() if hardware.capability else memory // 4
        return int(self._share * free)

    def _batches(self, drafts: list[Draft]) -> Iterator[list[Draft]]:
        """For the model's own `generate`. All rows run as long as the first, so none may need more positions."""
        batch: list[Draft] = []
        for draft in sorted(drafts, key=lambda draft: (-len(draft.ids), -draft.request.longest)):
            if batch:
                first = batch[0]
                unlike = _left(draft) > _left(first) or (len(draft.ids) < len(first.ids) and not self.model.pads)
                # Past `max_paged`, rope changes with the length, and the longest row would change the others.
                rows = 1 if self.model.max_paged else min(self._rows, _BATCH_TOKENS // first.request.longest)
                if unlike or len(batch) >= rows or first.request.images or draft.request.images:
                    yield batch
                    batch = []
            batch.append(draft)
        if batch:
            yield batch

    def _with_own_cache(self, drafts: list[Draft], rule: Rule, add: _Add) -> None:
        device, temperatures = self.model.device, [draft.request.temperature for draft in drafts]
        chooser = Chooser(rule, not any(temperatures), len(drafts), self.model.vocab_size, device)
        for slot, draft in enumerate(drafts):
            chooser.begin(slot, draft.ids)

        def choose(logits: Tensor) -> tuple[Tensor, bool]:
            uniforms = [draft.uniform(len(draft.request.prompt) + len(draft.tokens)) for draft in drafts]
            sampling = torch.tensor([temperatures, uniforms], dtype=torch.float32, device=device)
            tokens, logprobs = chooser(logits, torch.arange(len(drafts), device=device), *sampling)
            for each in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
                add(*each)
            return tokens, all(draft.completion for draft in drafts)

        tower, first = self.model.tower, drafts[0]
        images = tower([Segment(np.array(first.ids), first.request.images)]) if tower and first.request.images else None
        self.model.generate([draft.ids for draft in drafts], _left(first), choose, images)


def _left(draft: Draft) -> int:
    return draft.request.max_tokens - len(draft.tokens)
