"""How long a step takes: its matmuls at the GPU's rate, plus its other kernels at the speed of memory."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from strop.corpus.example import TokenSequence, numbered
from strop.corpus.forest import Forest, cut, divided, merged, straddling
from strop.corpus.packing import balance, pack_sequences
from strop.job import Job
from strop.job.objectives import PAIRED, WITH_REFERENCE
from strop.job.resolved import ResolvedPlan
from strop.kernels.dense_attention import ROWS, dense_rows
from strop.kernels.flash import MAX_HEAD_DIM
from strop.kernels.layout import NO_WINDOW
from strop.kernels.linear import margin_for
from strop.kernels.newton_schulz import operations
from strop.models.architecture import Architecture, AttentionConfig, DeltaConfig, FusedLinear
from strop.models.backend import Backend
from strop.models.peft.targets import adapted, trainable
from strop.planning.memory import bytes_of, defers, matrix_bytes, mlp_tokens
from strop.planning.rates import Rates, likely_rates
from strop.runtime.hardware import DTYPES, Hardware

# These come from profiles on an H100. First, the fraction of the matmuls' rate that each attention kernel nears on long
# sequences, and a query's fixed costs, in keys.
_ATTENTION, _EXTRA_KEYS = {"cudnn": 0.66, "triton": 0.43, "plain": 0.34}, 450
_PLAIN_TREE = 0.5  # of the plain rate, with masks and a second forward pass
_DELTA_RULE, _UNROLLING = 0.16, 0.7
_GROUPED = 0.7  # of the matmuls' rate, for experts. It is that of PyTorch's grouped matmul on an H200.
_FORWARD = 0.4  # of a layer's time, and so the cost of recomputing it
_KERNEL_SECONDS = 2.5e-6  # in which the GPU fills and drains, for each kernel
LAUNCH_SECONDS = 63e-6  # of Python's, for each kernel that no graph replays; two hosts took 57 and 70
_STEP_SECONDS = 1e-3  # in which the GPU waits for the host, before a step's first kernel and its update
_RELAUNCH, _PER_SLICE = 0.9, 0.8  # of a layer's time in Python: to recompute it, and for each further slice of its MLP
_HEADROOM = 1.5  # how many times as fast as the GPU Python must be, to be sure to keep ahead of it
_FETCHED_BYTES = 25e9  # a second, from the host to the GPU
_PLAIN_TRAFFIC = 3  # how many times the bytes the plain forms move
_UPDATE_BYTES = {"adamw": 38, "adamw8bit": 26, "muon": 84}  # to zero, measure and apply the gradient of one weight


def micro_batches(sequences: Sequence[TokenSequence], backend: Backend, resolved: ResolvedPlan) -> list[list[Forest]]:
    """A step's, for each GPU."""
    has_images = any(each.images for each in sequences)
    if resolved.share:
        trunk = 0 if has_images and backend.architecture.two_way_images else resolved.trunk  # it could end in an image
        return [cut(part, resolved.capacity, trunk) for part in divided(merged(sequences), resolved.gpus)]

    def split(packed: list[TokenSequence]) -> list[Forest]:
        left, alone = iter(packed), has_images and backend.architecture.lacking
        counts = [1] * len(packed) if alone else backend.split(list(map(len, packed)))
        return [Forest.unmerged(list(islice(left, count))) for count in counts]

    parts = (pack_sequences(part, resolved.capacity) for part in balance(sequences, resolved.gpus))
    return [[batch for packed in part for batch in split(packed)] for part in parts]


def step_seconds(
    job: Job, backend: Backend, resolved: ResolvedPlan, rates: Rates, sequences: Sequence[TokenSequence]
) -> float:
    model, full, itemsize = backend.architecture, job.method == "full", DTYPES[job.dtype].itemsize
    matrices, recomputed = sum(fused.size for fused in model.all_linears()), resolved.recomputed / model.layers
    traffic = itemsize * (_PLAIN_TRAFFIC if resolved.eager else 1) / rates.bytes
    in_layers, in_head = matmul_operations(job, model, rates.fp8_gain or 1, resolved.fp8_head)
    of_experts = sum(fused.active_size for fused in model.all_linears() if fused.experts)
    in_layers += round((6 if full else 4) * of_experts * (1 / _GROUPED - 1))
    per_token = in_layers / rates.operations + _values_moved(job, model) * traffic
    per_target = in_head / rates.operations + 3 * model.vocab_size * traffic
    fetched = itemsize * model.looked_up / model.vocab_size / _FETCHED_BYTES if resolved.offload != "none" else 0
    offloaded_layers = resolved.recomputed if resolved.offload == "all" else 0
    offloading = 2 * itemsize * offloaded_layers * model.hidden_size / _FETCHED_BYTES
    # An expert has few tokens, so reading its weights takes time too, and half of that is not hidden.
    per_batch = sum(x.size * (2.5 * _dequantises(job, x, rates) + bool(x.experts)) for x in model.all_linears())
    per_batch, forward = per_batch * traffic, _FORWARD
    if full:  # each micro-batch adds to every gradient in fp32, and each slice of the loss to the head's
        per_batch, forward = 8 * matrices / rates.bytes, 0.75 * _FORWARD
        per_target += 8 * model.vocab_size * model.hidden_size / resolved.loss_rows / rates.bytes
        if job.weights == "fp8":  # each weight is read twice, and rounded
            per_batch += 6 * (matrices + model.vocab_size * model.hidden_size) / rates.bytes
    elif job.weights == "fp8" and rates.fp8_gain:  # each weight is transposed for the backward pass
        per_batch += 2 * matrices / rates.bytes
    launches = _launches(job, model, rates)
    per_batch += _KERNEL_SECONDS * launches
    # An MLP in slices is recomputed in any layer, and once more in a recomputed one that norms its output.
    in_mlps = sum(3 * model.hidden_size * block.active_size for block in model.blocks) / _active(model)
    sliced = forward * in_mlps * (1 if model.sandwich else 1 - recomputed)
    wide = sum(attention.head_dim > MAX_HEAD_DIM for attention in model.attentions)
    link = (resolved.gpus - 1) / resolved.gpus / rates.link  # seconds for a byte to be gathered or reduced
    # FSDP2 gathers each layer twice, and reduces any gradient in fp32, beside the arithmetic.
    sharded = link * (2 * matrix_bytes(job, model) + (4 * model.parameters if full else 0)) if resolved.shard else 0

    tail = tail_share(model) if resolved.skips else 0.0
    eager_layers = 1 / model.layers if resolved.skips else 0.0  # outside the graphs
    eager_launches = launches * eager_layers if resolved.graphs else launches

    def seconds(forest: Forest, forward_only: bool = False) -> float:
        tokens, (positions, needed, targets) = forest.tokens, computed_positions(forest)
        if costs := backend.layer_costs(resolved, itemsize, forest.lengths):
            layers = costs[0] / rates.operations + costs[1] / rates.bytes
        else:
            mixing = _mixing_cost(model, resolved, forest, positions, needed if resolved.skips else positions)
            layers = (tokens - tail * (tokens - len(needed))) * per_token + per_batch + mixing / rates.operations
        chunks = wide * tokens / 512  # of chunked attention, which no graph holds
        host = LAUNCH_SECONDS * (eager_launches + 6 * chunks) if rates.on_gpu else 0
        if forest.role == "store" or forward_only:
            return forward * max(layers, host) + per_target * targets / (3 if full else 2)
        more_slices = (tokens - 1) // mlp_tokens(resolved, tokens)
        layers *= 1 + forward * recomputed + (sliced if more_slices else 0)
        host *= 1 + _RELAUNCH * recomputed + _PER_SLICE * more_slices
        return max(layers, host, offloading * tokens, sharded) + fetched * tokens + per_target * targets

    paired = job.objective in PAIRED and len(sequences) % 2 == 0
    by_gpu = micro_batches(numbered(sequences) if paired else sequences, backend, resolved)
    split = straddling(by_gpu, [(n, n + 1) for n in range(0, len(sequences), 2)]) if paired else set()

    extra_passes = _forward_passes(job) + (balances(job, model) and sum(map(len, by_gpu)) > 1)

    def with_extra_passes(forest: Forest) -> float:
        passes = extra_passes + bool(split and split & forest.owners)
        return seconds(forest) + (passes * seconds(forest, forward_only=True) if passes else 0)

    update = _update_seconds(job, model, resolved, rates, link)
    return update + max(sum(map(with_extra_passes, batches)) for batches in by_gpu)


def _update_seconds(job: Job, model: Architecture, resolved: ResolvedPlan, rates: Rates, link: float) -> float:
    """Of summing the GPUs' gradients, and of the optimiser."""
    seconds = _UPDATE_BYTES[job.optimizer] * trainable(job, model) / rates.bytes
    if job.method == "full" and resolved.shard:
        seconds /= resolved.gpus
    else:
        seconds += 2 * 4 * trainable(job, model) * link
    if job.optimizer == "muon":
        linears = list(model.all_linears())
        work = sum(x.matrices * operations(rows, x.inputs) for x in linears for rows in x.outputs.values())
        seconds += work / rates.operations / resolved.gpus
        seconds += 2 * DTYPES[job.dtype].itemsize * sum(x.size for x in linears) * link * (2 if resolved.shard else 1)
    return seconds + (_STEP_SECONDS if rates.on_gpu else 0)


def balances(job: Job, model: Architecture) -> bool:
    """Whether the job has the experts' balancing loss, which reads every token of the step in every layer."""
    return job.method == "full" and bool(model.experts and model.experts.balance)


def _active(model: Architecture) -> int:
    """How many weights of the layers' matrices a token meets."""
    return sum(fused.active_size for fused in model.all_linears())


def _forward_passes(job: Job) -> float:
    """Beside the one with gradients: the reference's, in the first epoch, and two on KTO's mismatched answers."""
    if job.objective == "grpo":
        return job.method != "full" and job.objective_options.beta > 0
    if job.objective not in WITH_REFERENCE:
        return 0
    return 1 / max(job.epochs or 1, 1) + (2 if job.objective == "kto" else 0)


def waits_on_python(
    job: Job, backend: Backend, resolved: ResolvedPlan, hardware: Hardware, sequences: Sequence[TokenSequence]
) -> bool:
    """Whether such a micro-batch might, without graphs: hosts differ, and not every micro-batch is full."""
    rates = likely_rates(hardware)
    rates = replace(rates, operations=_HEADROOM * rates.operations, bytes=_HEADROOM * rates.bytes)
    launched, replayed = (
        step_seconds(job, backend, replace(resolved, graphs=graphs), rates, sequences) for graphs in (False, True)
    )
    return launched > replayed


def matmul_operations(job: Job, model: Architecture, fp8_gain: float, fp8_head: bool) -> tuple[int, int]:
    """In the layers for each token, and in the head for each target: 4 for a frozen weight, and 6 for a trained one.

    The GPU does `fp8_gain` operations in FP8 in the time of one in 16 bits.
    """
    matrices, head = _active(model), model.vocab_size * model.hidden_size
    in_layers = round(4 * matrices / (fp8_gain if job.weights == "fp8" else 1))
    in_head = round(2 * head * (1 + 1 / (fp8_gain if fp8_head else 1)))
    if job.method == "full":
        return in_layers + 2 * matrices, in_head + 2 * head
    return in_layers + 6 * trainable(job, model, active=True), in_head


def suits_fp8_head(job: Job) -> bool:
    return job.weights == "fp8" and job.objective != "gkd"  # which has a backward pass of its own


def tail_share(model: Architecture) -> float:
    """Of the layers' matmuls: those that a token can skip if no loss reads it."""
    first = model.last_kv_layer
    sizes = [sum(fused.active_size for fused in linears.values()) for linears in model.linears_by_layer]
    return (sum(sizes[first:]) - model.linears_by_layer[first]["mix_in"].size) / sum(sizes)


def computed_positions(forest: Forest) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
    """The positions of its tokens and of those that a loss reads, and how many distinct targets it has."""
    positions = np.concatenate(
        [np.arange(depth, len(x)) for x, depth in zip(forest.sequences, forest.depths, strict=True)]
    )
    predictors = forest.supervision.predictors
    return positions[forest.past :], positions[np.unique(predictors)], len(predictors)


def mixing_operations(mixer: AttentionConfig | DeltaConfig, positions: NDArray[np.int64], extra_keys: int = 0) -> int:
    """The forward operations of one layer on tokens at these positions."""
    if isinstance(mixer, DeltaConfig):  # three matmuls with the state, and four inside chunks of 64
        return len(positions) * mixer.heads * mixer.head_dim * (6 * mixer.head_dim + 8 * 64)
    keys = int(np.minimum(positions + 1, mixer.window or NO_WINDOW).sum()) + extra_keys * len(positions)
    return 4 * mixer.heads * mixer.head_dim * keys


def _dequantises(job: Job, fused: FusedLinear, rates: Rates) -> bool:
    """Whether each matmul first writes its weight out in 16 bits."""
    if fused.experts:
        return bytes_of(fused, job) < 1
    return job.stored_weights != "bf16" and not (job.weights == "fp8" and rates.fp8_gain)


def _mixing_cost(
    model: Architecture,
    resolved: ResolvedPlan,
    forest: Forest,
    positions: NDArray[np.int64],
    in_tail: NDArray[np.int64],
) -> float:
    """Of all layers, forward and backward, in operations at the matmuls' rate."""
    branches, own_kernel, first = sum(map(bool, forest.depths)), resolved.kernel(forest.lengths), model.last_kv_layer

    def cost(mixer: AttentionConfig | DeltaConfig, tail: bool) -> float:
        if isinstance(mixer, DeltaConfig):  # a branch repeats or pads about a chunk, and all are gathered and scattered
            unrolled = _UNROLLING + 64 * branches / len(positions) if branches else 0
            return mixing_operations(mixer, positions) * (1 + unrolled) / _DELTA_RULE
        kernel, narrowed = own_kernel, tail and resolved.skips
        if kernel == "cudnn" and (
            narrowed or mixer.head_dim > MAX_HEAD_DIM or (mixer.window or NO_WINDOW) < resolved.seq_len
        ):
            kernel = "triton"
        rate = _ATTENTION[kernel] * (_PLAIN_TREE if kernel == "plain" and (branches or narrowed) else 1)
        dense = 0  # of the operations, those that cuDNN does on the trunk
        if (
            forest.trunk
            and resolved.attention == "cudnn"
            and not (narrowed or mixer.window)
            and mixer.head_dim in (64, 128)
        ):
            rows = ROWS * len(dense_rows(forest.tokens, sum(forest.lengths), forest.trunk))
            dense = 4 * mixer.heads * mixer.head_dim * rows * forest.trunk
        own = mixing_operations(mixer, in_tail if tail else positions, _EXTRA_KEYS) - dense
        return own / rate + dense / _ATTENTION["cudnn"]

    return 3 * sum(cost(block.mixer, index >= first) for index, block in enumerate(model.blocks))


def _launches(job: Job, model: Architecture, rates: Rates) -> int:
    """About how many kernels a micro-batch launches, forward and backward."""
    chosen = set(adapted(job, model))
    count = sum(26 if isinstance(block.mixer, DeltaConfig) else 11 for block in model.blocks)
    count += sum(40 for block in model.blocks if block.experts)  # to route
    for fused in model.all_linears():
        count += (3 if job.method == "full" else 2) + (2 * len(fused.outputs) if _dequantises(job, fused, rates) else 0)
        count += 5 if job.method == "full" and job.weights == "fp8" else 0
        if adapters := len(chosen & fused.outputs.keys()):
            # Unfolded, each adapter has three matmuls and a sum of its own.
            count += (8 if job.dropout else 7) + (1 if margin_for(job.rank * adapters) else 4 * adapters)
            count += 17 + 3 * adapters if job.method == "dora" else 0
    return count


def _values_moved(job: Job, model: Architecture) -> int:
    """What a token reads and writes outside the large matmuls and attention, forward and backward."""
    chosen, values = set(adapted(job, model)), 0
    norms = (16 + (4 if model.sandwich else 0) + (10 if model.per_layer_size else 0)) * model.hidden_size
    for block in model.blocks:
        heads = (block.mixer.heads + 2 * block.mixer.kv_heads) * block.mixer.head_dim
        values += 4 * block.experts.top_k * model.hidden_size if block.experts else 0  # rows, written and summed
        values += norms + 8 * block.active_size + (14 if isinstance(block.mixer, DeltaConfig) else 5) * heads
    for linears in model.linears_by_layer:
        if defers(job) and "down" in linears and chosen & linears["down"].outputs.keys():
            values -= (2 if job.dropout else 1) * linears["down"].inputs
    for fused in model.all_linears():
        if job.weights == "fp8" and not fused.experts:  # a byte more is written of each input and gradient
            values += fused.inputs + sum(fused.outputs.values())
        if outputs := [size for name, size in fused.outputs.items() if name in chosen]:
            folded = margin_for(job.rank * len(outputs)) > 0
            values += 5 * sum(fused.outputs.values()) if job.method == "dora" else 0
            if fused.experts:
                values += 2 * fused.uses * (fused.inputs + sum(outputs))
            else:
                values += (2 if folded and not job.dropout else 4) * fused.inputs + (1 if folded else 4) * sum(outputs)
    return values
