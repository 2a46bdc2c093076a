"""How much memory a job takes under a plan, from the model's architecture alone."""

from collections.abc import Iterator

from strop.job import Job
from strop.job.objectives import WITH_REFERENCE
from strop.job.resolved import ResolvedPlan
from strop.kernels.chunked_attention import MAX_SCORES
from strop.kernels.experts import dequantised_experts
from strop.kernels.flash import MAX_HEAD_DIM
from strop.kernels.gate import MAX_DEFERRED_RANK
from strop.kernels.launch import next_power_of_2
from strop.kernels.newton_schulz import BATCH_VALUES
from strop.models.architecture import Architecture, Block, DeltaConfig, FusedLinear
from strop.models.backend import Backend
from strop.models.native.decoder import SLICE_TOKENS
from strop.models.peft.targets import adapted, trainable
from strop.models.quant.formats import rounds_experts
from strop.runtime.hardware import CONTEXT_BYTES, DTYPES

_WORKSPACE = 2**28  # cuBLAS's for each stream, and the allocator's pages that are partly used
_GRAPH = 2**18  # for each layer of each size, outside the allocator
_BITS = {"nf4": 4.13, "figquant": 4.13, "figquant-classic": 4.25, "fp8": 8.25}
_GATHERED = 4  # layers at a time under FSDP2: this one and the next, each also in a buffer that it arrives in


def estimate(job: Job, backend: Backend, resolved: ResolvedPlan) -> dict[str, int]:
    """Bytes on each GPU, by part."""
    model, itemsize, tokens = backend.architecture, DTYPES[job.dtype].itemsize, resolved.capacity
    recomputed, width = resolved.recomputed, model.hidden_size

    # In values a token. The peak is at the loss, or in the backward pass of a recomputed layer.
    at_once = mlp_tokens(resolved, tokens) / tokens
    kept = [resolved.supervised if index >= model.last_kv_layer else 1 for index in range(model.layers)]
    mlps = [
        min(at_once, share) * values for share, values in zip(kept, _saved_in_mlps(job, model, resolved), strict=True)
    ]
    kept[model.last_kv_layer] = 1
    layers = [
        share * _saved(job, model, x, resolved) + mlp for x, share, mlp in zip(model.blocks, kept, mlps, strict=True)
    ]
    whole = sum(layers[recomputed:])
    if at_once < 1:  # one slice of one MLP exists at a time
        whole -= sum(sorted(mlps[recomputed:])[:-1])
    saved = max(whole, *layers[:recomputed], 0) * (1.5 if resolved.attention == "plain" else 1)
    saved += width * (2 if resolved.offload == "all" else recomputed) + model.layers * model.per_layer_size
    widest = max(min(at_once, share) * _widest(job, model, x) for share, x in zip(kept, model.blocks, strict=True))
    working = (2 * widest + 6 * width) * tokens * itemsize
    scores = 8 * min(MAX_SCORES, 8 * tokens**2) if any(x.head_dim > MAX_HEAD_DIM for x in model.attentions) else 0
    logits = resolved.loss_rows * model.vocab_size * (itemsize + 4 if resolved.eager else itemsize)
    if resolved.fp8_head:
        logits += resolved.loss_rows * model.vocab_size
    if resolved.graphs:  # whose pool gives nothing back; beside it is whatever runs outside the graphs
        embedding = 3 * model.layers * model.per_layer_size * tokens * itemsize if job.method != "full" else 0
        outside = max(scores, embedding, working if job.weights == "fp8" else 0)  # FP8's held-out loss has no graphs
        if resolved.skips:
            outside = max(outside, scores + resolved.supervised * working)
        activations = 1.04 * (saved * tokens * itemsize + working) + max(outside - logits, 0)
    else:  # the backward pass works where the logits were
        activations = 1.02 * saved * tokens * itemsize + max(max(working, scores) - logits, 0)
    # A trunk's keys and values: as stored, as joined to a micro-batch's own, and their fp32 gradients.
    keys = sum(each.kv_heads * each.head_dim for each in model.attentions if each.kv_source is None)
    activations += resolved.trunk * 2 * keys * (2 * itemsize + 4)
    graphs = _GRAPH * (model.layers + recomputed // 2) * resolved.graph_count if job.data != () else 0
    # fp32 values and gradients, and Adam's two moments
    trained = trainable(job, model) * (10.03 if job.optimizer == "adamw8bit" else 16)
    orthogonalising = 0
    if job.optimizer == "muon":  # which has one moment, and takes a batch of matrices through five buffers
        sizes = [fused.size for fused in model.all_linears()]
        largest = max(fused.inputs * max(fused.outputs.values()) for fused in model.all_linears())
        trained, orthogonalising = trained - 4 * sum(sizes), 5 * itemsize * min(max(BATCH_VALUES, largest), sum(sizes))
    if job.method != "full" and job.objective in (*WITH_REFERENCE, "grpo") and job.objective_options.beta:
        trained += 4 * trainable(job, model)  # their first values
    weights = (_trained_weights if job.method == "full" else _frozen_weights)(job, model, resolved, itemsize)
    return {
        "context": CONTEXT_BYTES + graphs,
        "workspace": _WORKSPACE,
        "weights": weights + (model.vocab_size * width if resolved.fp8_head else 0),
        "trained": int(trained / resolved.gpus if resolved.shard and job.method == "full" else trained),
        "activations": int(activations + orthogonalising if resolved.graphs else max(activations, orthogonalising)),
        "logits": logits,
    } | backend.memory(resolved, itemsize)


def on_host(job: Job, model: Architecture, resolved: ResolvedPlan) -> int:
    """The bytes that offloading keeps in host memory."""
    itemsize = DTYPES[job.dtype].itemsize
    tables = model.looked_up * itemsize if resolved.offload != "none" and job.method != "full" else 0
    each = next_power_of_2(resolved.capacity * model.hidden_size * itemsize)  # as PyTorch rounds pinned memory
    return tables + (resolved.recomputed * each if resolved.offload == "all" else 0)


def mlp_tokens(resolved: ResolvedPlan, tokens: int) -> int:
    """How many of a micro-batch's tokens go through an MLP at a time."""
    return min(tokens, SLICE_TOKENS) if resolved.offload == "all" else tokens


def stored_bytes(job: Job) -> float:
    """Of one weight in a layer's matrices."""
    return DTYPES[job.dtype].itemsize if job.stored_weights == "bf16" else _BITS[job.weights] / 8


def bytes_of(fused: FusedLinear, job: Job) -> float:
    """Of one of its weights."""
    if fused.experts and not rounds_experts(fused.experts, job.weights):
        return 4.25 / 8 if fused.experts.mxfp4 else DTYPES[job.dtype].itemsize
    return stored_bytes(job)


def matrix_bytes(job: Job, model: Architecture) -> float:
    """Of all the layers' matrices."""
    return sum(fused.size * bytes_of(fused, job) for fused in model.all_linears())


def _trained_weights(job: Job, model: Architecture, resolved: ResolvedPlan, itemsize: int) -> int:
    if not resolved.shard:  # in fp32 the model reads the trained values themselves
        return model.parameters * itemsize if itemsize < 4 else 0
    # What is gathered has an fp32 gradient, which FSDP2 copies to reduce it.
    outer, layer = model.parameters - sum(model.layer_sizes), max(model.layer_sizes)
    return outer * (2 * itemsize + 8) + layer * (_GATHERED * itemsize + 12) + 4 * outer // resolved.gpus


def _frozen_weights(job: Job, model: Architecture, resolved: ResolvedPlan, itemsize: int) -> int:
    matrices = [fused.size for fused in model.all_linears()]
    others = (model.parameters - sum(matrices) - (model.looked_up if resolved.offload != "none" else 0)) * itemsize
    held = matrix_bytes(job, model)
    if resolved.shard:  # in the transformers backend, a layer's experts too
        beside = (sum(model.layer_sizes) - sum(matrices)) * itemsize
        others, held = others - beside, (held + beside) * (1 / resolved.gpus + _GATHERED / model.layers)
    dense = [fused.size for fused in model.all_linears() if not fused.experts]
    packed = {
        (x.matrices, x.size // x.matrices) for x in model.all_linears() if x.experts and bytes_of(x, job) < itemsize
    }
    of_experts = max((dequantised_experts(count, size, 1) * size for count, size in packed), default=0) * itemsize
    if job.weights == "bf16":
        return others + int(held * (1 + 0.03 * sum(dense) / sum(matrices))) + of_experts  # with their margins
    dequantised = 14 if resolved.eager or job.weights == "fp8" else itemsize  # which is rounded in fp32 as it loads
    return others + int(held) + max(max(dense) * dequantised, of_experts)


def _saved(job: Job, model: Architecture, block: Block, resolved: ResolvedPlan) -> int:
    """What a layer saves for its backward pass outside its MLP, in values a token."""
    mixer = block.mixer
    q, keys = mixer.heads * mixer.head_dim, mixer.kv_heads * mixer.head_dim
    if isinstance(mixer, DeltaConfig):
        # Before and after the convolution; the gate, U, the output twice, T and P; and a state for each chunk.
        mixing = 2 * mixer.channels + 5 * q + q * mixer.head_dim // 64
        if resolved.attention == "plain":
            mixing += 24 * q
        if resolved.share:  # a tree's tokens are gathered
            mixing += mixer.channels
    else:
        gated_q = 2 * q if mixer.gated else q
        heads = gated_q + (2 * keys if mixer.kv_source is None else 0)
        mixing = (2 * heads if mixer.norms else heads) + gated_q
        if mixer.norms and not mixer.value_norm and mixer.kv_source is None:  # the values stay where they are
            mixing -= keys
    streams = 4 + (2 if model.sandwich else 0) + (2 if model.per_layer_size else 0)
    return streams * model.hidden_size + mixing + 3 * model.per_layer_size + 7 * job.rank + 400


def defers(job: Job) -> bool:
    """Whether the gate's backward pass finishes that of the next layer's adapter."""
    return job.method != "full" and job.rank <= MAX_DEFERRED_RANK and job.weights != "fp8"


def _saved_in_mlps(job: Job, model: Architecture, resolved: ResolvedPlan) -> Iterator[int]:
    chosen = set(adapted(job, model))
    for block, linears in zip(model.blocks, model.linears_by_layer, strict=True):
        # A frozen matmul saves its input only for an adapter, whose gradient the gate's backward pass may take over.
        frozen = {part: linears[part] for part in ("gate_up", "down") if chosen and part in linears}
        saving = [part for part, x in frozen.items() if chosen & x.outputs.keys()]
        if "down" in saving and defers(job) and not resolved.eager:
            saving.remove("down")
        values = 3 * block.intermediate_size - sum(x.inputs for part, x in frozen.items() if part not in saving)
        if experts := block.experts:
            keeps_middle = not chosen or chosen & linears["experts_out"].outputs.keys()
            values += experts.top_k * ((3 if keeps_middle else 2) * experts.intermediate_size + 2 * job.rank + 24)
            values += {None: 0, "gated": 1, "normed": 6}[experts.shared] * model.hidden_size + 4 * experts.count
        if job.method == "dora":  # which keeps each adapted matmul's output, the mixer's too
            counted = {"gate_up", "mix_in"} if getattr(block.mixer, "norms", False) else {"gate_up"}
            more = (x for part, x in linears.items() if x.bias or part not in counted)
            values += sum(sum(x.outputs.values()) for x in more if chosen & x.outputs.keys())
        yield values


def _widest(job: Job, model: Architecture, block: Block) -> float:
    """Half of what a token's MLP has at once beside what it saves. Each of its experts has a whole row of output."""
    of_experts = block.experts.top_k * (block.experts.intermediate_size + model.hidden_size / 2) if block.experts else 0
    return max((1.5 if defers(job) else 1) * block.intermediate_size, of_experts)
