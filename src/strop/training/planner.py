"""From a job and a card to the fastest route that fits."""

from collections.abc import Iterator
from itertools import dropwhile

from strop.job import Job, Plan, UserError
from strop.kernels.delta_chunks import SIZES
from strop.kernels.flash import LARGEST_HEAD
from strop.models.shape import Architecture, DeltaShape
from strop.training.card import Card
from strop.training.memory import estimate
from strop.training.route import Route

# More tokens to a pass than this take more memory and no less time: on a CPU, and on a card.
_PASS_TOKENS = 2048, 16384


def routes(job: Job, plan: Plan, model: Architecture, card: Card, most_tokens: int) -> list[Route]:
    """The fastest route that should fit, then ever leaner ones to fall back on. `most_tokens` is the largest step."""
    budget = min(plan.memory_bytes or card.memory, card.memory)

    def needs(route: Route) -> int:
        return sum(estimate(job, model, route, most_tokens).values())

    ladder = list(dict.fromkeys(_ladder(job, plan, model, card, most_tokens)))
    fitting = list(dropwhile(lambda route: needs(route) > budget, ladder))
    if not fitting and needs(ladder[-1]) > 1.15 * budget:  # nearer than that, the card has the last word
        cures = ["--weights nf4"] * (job.weights == "bf16") + ["a shorter --seq-len", "a lower --rank"]
        cures += ["fewer pinned plan options"] * (plan != Plan(memory=plan.memory))
        raise UserError(
            f"This job needs about {needs(ladder[-1]) / 2**30:.1f} GiB, and has {budget / 2**30:.1f} GiB "
            f"on the {card.name}. Try {', '.join(cures)} or a smaller model."
        )
    return fitting or ladder[-1:]


def _ladder(job: Job, plan: Plan, model: Architecture, card: Card, most_tokens: int) -> Iterator[Route]:
    if model.lacking and (plan.offload not in (None, "none") or plan.attention not in (None, "plain")):
        raise UserError("--offload and --attention are for strop's own decoder, which this model does not run on.")
    eager, attention = _kernels(job, plan, card)
    attention = "plain" if model.lacking else attention
    capturable = attention != "plain" and all(
        block.mixer.size in SIZES if isinstance(block.mixer, DeltaShape) else block.mixer.size <= LARGEST_HEAD
        for block in model.blocks
    )
    pinned = {None: None, "none": 0, "all": model.layers}.get(plan.recompute, plan.recompute)  # type: ignore[arg-type]
    if isinstance(pinned, int) and pinned > model.layers:
        raise UserError(f"--recompute {pinned} is more than the model's {model.layers} layers. Use --recompute all.")

    def route(rows: int, recomputed: int, offload: str) -> Route:
        recomputed = pinned if isinstance(pinned, int) else recomputed
        rows, offload = plan.micro_batch or rows, plan.offload or offload
        return Route(rows, job.seq_len, recomputed, offload, attention, eager, capturable)

    step_rows = -(-most_tokens // job.seq_len)
    for rows in range(min(step_rows, _PASS_TOKENS[card.capability is not None] // job.seq_len), 1, -1):
        passes = -(-step_rows // rows)
        yield route(-(-step_rows // passes), 0, "none")  # as many passes, more evenly filled
    yield route(1, 0, "none")
    for eighths in range(9):  # looking tokens up on the host costs less than recomputing a layer
        yield route(1, -(-model.layers * eighths // 8), "embeddings" if card.capability and model.looked_up else "none")
    if card.capability and not model.lacking:
        yield route(1, model.layers, "all")


def _kernels(job: Job, plan: Plan, card: Card) -> tuple[bool, str]:
    """Whether the plain forms run, and the attention kernel."""
    eager = bool(plan.eager) or not card.triton or job.dtype == "fp32"
    fast = not eager and card.modern
    if not fast and plan.attention not in (None, "plain"):
        raise UserError(
            f"--attention {plan.attention} needs an Ampere or later card with Triton, and 16-bit arithmetic. "
            "Use --attention plain, or leave the option out."
        )
    return eager, plan.attention or ("plain" if not fast else "cudnn" if card.capability == (9, 0) else "triton")
