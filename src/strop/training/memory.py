"""How much memory a job takes on a route, from the model's shape alone."""

from strop.job import Job
from strop.models.adapters import trainable_parameters
from strop.models.families import Architecture
from strop.training.card import CONTEXT_BYTES, DTYPES
from strop.training.route import Route

_BITS = {"nf4": 4.13, "figquant": 4.13, "figquant-classic": 4.25}


def estimate(job: Job, model: Architecture, route: Route, most_tokens: int) -> dict[str, int]:
    """Bytes by part, when a pass holds at most `most_tokens`."""
    size, tokens = DTYPES[job.dtype].itemsize, min(route.capacity, most_tokens)
    linears = list(model.all_linears())
    matrices = [joined.inputs * sum(joined.outputs.values()) for joined in linears]
    weights = (model.parameters - sum(matrices)) * size
    if route.offload != "none" and not model.tied:
        weights -= model.vocabulary * model.width * size
    if job.weights == "bf16":
        weights += int(sum(matrices) * size * 1.03)  # with their margins
    else:
        weights += int(sum(matrices) * _BITS[job.weights] / 8) + max(matrices) * (14 if route.eager else size)

    # What a layer keeps for its backward pass: two streams and their norms, q, k, v, attention's output, and the MLP's.
    q, kv = model.heads * model.head_size, model.key_heads * model.head_size
    layer = 4 * model.width + (q + 2 * kv) * (1 + model.head_norms) + q + 3 * model.mlp_width + 512
    if route.eager or route.attention == "plain":
        layer = layer * 3 // 2
    kept = (model.layers - route.recomputed) * layer
    kept += model.width * (2 if route.offload == "all" else route.recomputed)
    working = max(layer - kept, 0) + 2 * model.mlp_width + 6 * model.width
    return {
        "context": CONTEXT_BYTES,
        "weights": weights,
        "adapters": 16 * trainable_parameters(job, linears),  # fp32 values, gradients and Adam's two moments
        "activations": int((kept + working) * tokens * size * 1.05),
        "logits": min(route.loss_rows, tokens) * model.vocabulary * (size + 4 * route.eager),
    }
