"""How long a step takes: its products at the card's rate, plus its other kernels at the speed of memory."""

from collections.abc import Sequence

from strop.corpus.document import Document
from strop.corpus.packing import share_out
from strop.job import Job
from strop.kernels.linear import margin_for
from strop.models.adapters import targeted, trainable_parameters
from strop.models.shape import Architecture, DeltaShape
from strop.training.card import DTYPES, Card
from strop.training.route import Route
from strop.workflows.benchmark.limit import mixing_operations
from strop.workflows.planning.cards import Rates

# These come from profiles on an H100. First, the share of the products' rate at which each attention kernel works.
_ATTENTION = {"cudnn": 0.52, "triton": 0.35, "plain": 0.28}
_DELTA_RULE = 0.16
_FORWARD = 0.4  # of a layer's time, and so the cost of recomputing it
_HOST_SECONDS = 0.004  # for Python to launch one layer's kernels, both ways
_PLAIN_TRAFFIC = 3  # how many times the bytes the plain forms move


def step_seconds(
    job: Job, model: Architecture, route: Route, card: Card, rates: Rates, documents: Sequence[Document]
) -> float:
    size, linears = DTYPES[job.dtype].itemsize, list(model.all_linears())
    frozen = sum(joined.size for joined in linears)
    trainable, again = trainable_parameters(job, linears), 1 + _FORWARD * route.recomputed / model.layers
    traffic = size * (_PLAIN_TRAFFIC if route.eager else 1) / rates.bytes
    per_token = (4 * frozen + 6 * trainable) / rates.operations + _values_moved(job, model) * traffic
    per_target = model.vocabulary * (4 * model.width / rates.operations + 3 * traffic)
    expanding = 0 if job.weights == "bf16" else 2 * 1.25 * frozen * traffic

    seconds = 22 * 4 * trainable / rates.bytes  # clipping and AdamW
    for some in share_out(documents, route.capacity):
        kernel = route.kernel(map(len, some))
        mixing = sum(
            3 * mixing_operations(block.mixer, len(document))
            / (_DELTA_RULE if isinstance(block.mixer, DeltaShape) else _ATTENTION[kernel])
            for block in model.blocks
            for document in some
        )  # fmt: skip
        layers = sum(map(len, some)) * per_token + expanding + mixing / rates.operations
        host = 0 if route.graphs or not card.capability else _HOST_SECONDS * model.layers
        seconds += again * max(layers, host) + per_target * sum(int(document.learned.sum()) for document in some)
    return seconds


def _values_moved(job: Job, model: Architecture) -> int:
    """What a token reads and writes outside the big products and attention, both ways."""
    chosen, values = set(targeted(job.targets, model.all_linears())), 0
    for block in model.blocks:
        mixer = block.mixer
        heads = (mixer.heads + 2 * mixer.key_heads) * mixer.size
        norms = 16 + 4 * model.sandwich + 10 * bool(model.per_layer_width)
        values += norms * model.width + 8 * block.mlp_width + (14 if isinstance(mixer, DeltaShape) else 5) * heads
    for joined in model.all_linears():
        if adapted := [outputs for name, outputs in joined.outputs.items() if name in chosen]:
            folded = margin_for(job.rank * len(adapted)) > 0
            values += (2 + 8 * bool(job.dropout)) * joined.inputs + (1 if folded else 4) * sum(adapted)
    return values
