"""What a vision tower adds to a job's memory and time."""

from collections.abc import Sequence

from strop.corpus.example import TokenSequence
from strop.images.image import Image, Segment
from strop.job import Job
from strop.job.resolved import ResolvedPlan
from strop.models.architecture import Architecture
from strop.models.backend import Backend
from strop.models.peft.targets import adapted
from strop.models.tower import CALL_TOKENS, TRAINED_CALL_TOKENS
from strop.models.vision import in_vision, part_of
from strop.planning.rates import Rates
from strop.runtime.hardware import DTYPES

# For each patch in a layer, in hidden sizes beside the MLP's middle: what exists at once, and what is read and written.
_HELD, _MOVED = 16, 120
_ATTENTION = 0.4  # of the matmuls' rate
_IDLE_SECONDS = 0.004  # for each image: the GPU waits while its pixels are copied, and the tower's kernels launched


def trains_tower(job: Job, model: Architecture) -> bool:
    return any(map(in_vision, adapted(job, model)))


def tower_bytes(job: Job, backend: Backend, resolved: ResolvedPlan) -> int:
    model = backend.architecture
    assert model.vision
    sizes, trained = model.vision.sizes, trains_tower(job, model)
    tokens = max(min(TRAINED_CALL_TOKENS if trained else CALL_TOKENS, resolved.capacity), resolved.image_tokens)
    values = (_HELD * sizes.hidden_size + 3 * sizes.intermediate_size) * (sizes.layers if trained else 1)
    weights = 0 if model.lacking else sizes.parameters  # which such a model counts among its own
    rows = 2 * resolved.capacity * model.hidden_size
    return (weights + tokens * sizes.patches * values + rows) * DTYPES[job.dtype].itemsize


def tower_operations(model: Architecture, sequences: Sequence[TokenSequence]) -> tuple[int, int]:
    """Forward, on the sequences' distinct images: in matmuls, and in attention."""
    assert model.vision
    sizes, images = model.vision.sizes, _images(sequences)
    attention = sum(x.tokens * sizes.patches * min(x.tokens * sizes.patches, sizes.tile_patches) for x in images)
    per_patch = sum(x.size for x in sizes.linears if part_of(next(iter(x.outputs))) == "tower")
    patches = sizes.patches * sum(x.tokens for x in images)
    return 2 * per_patch * patches, 4 * sizes.layers * sizes.hidden_size * attention


def tower_seconds(job: Job, backend: Backend, rates: Rates, sequences: Sequence[TokenSequence]) -> float:
    """In a step, on average. A frozen tower's output is taken to stay in the cache from the first epoch on."""
    model = backend.architecture
    assert model.vision
    sizes, (matmuls, attention) = model.vision.sizes, tower_operations(model, sequences)
    images = _images(sequences)
    patches = sizes.patches * sum(image.tokens for image in images)
    moved = sizes.layers * (_MOVED * sizes.hidden_size + 8 * sizes.intermediate_size) * DTYPES[job.dtype].itemsize
    forward = (matmuls + attention / _ATTENTION) / rates.operations + moved * patches / rates.bytes
    forward += _IDLE_SECONDS * len(images) if rates.on_gpu else 0
    if trains_tower(job, model):  # twice forward, and backward
        return 3.5 * forward
    return forward if model.lacking else forward / max(job.epochs or 1, 1)


def _images(sequences: Sequence[TokenSequence]) -> set[Image]:
    return {image for each in sequences for image in Segment(each.ids, each.images).reached}
