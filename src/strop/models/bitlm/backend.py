"""BitLM as a backend."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from strop.job.resolved import ResolvedPlan
from strop.models.architecture import HEAD
from strop.models.backend import Backend, Feature, Network
from strop.models.bitlm import costs
from strop.models.bitlm.architecture import BitArchitecture
from strop.models.bitlm.generation import BitModel
from strop.models.bitlm.network import BitLM, weights
from strop.models.checkpoint import Checkpoint
from strop.models.language import LanguageModel
from strop.models.parameters import Parameters, model_groups
from strop.models.storage import Storage

_UNSUPPORTED: dict[Feature, str] = {
    "lora": "is a BitLM, whose weights are signs, to which no adapter can be added. Use --method full.",
    "shard": "is a BitLM, which cannot be sharded. Leave --shard out.",
    "share": "is a BitLM, whose kernels take no prefix trees. Leave --share out.",
    "full fp8": "is a BitLM, whose weights are signs. Leave --weights out.",
    "chat": "is a BitLM, which answers no prompts: it only continues plain text, with its own one-bit weights. "
    "Use `strop eval --task loss`, or `strop chat` without --system and --weights.",
    "prompts": "is a BitLM, which answers no prompts. Leave --objective out.",
    "transformers": "is a BitLM, which only strop runs. It takes train, plan, bench, chat and eval's loss.",
}


class BitBackend(Backend):
    architecture: BitArchitecture
    attention_kernels = ("triton", "plain")
    draws_noise = noise_by_token = True
    unsupported = _UNSUPPORTED

    def load_trainable(self, seed: int, storage: Storage) -> tuple[Network, Parameters]:
        model = self.architecture
        # Signs are taken straight from the fp32 values, so those need no copy in 16 bits.
        groups = model_groups(model.shapes(), [model.embedding, HEAD], (), ())
        parameters = Parameters(groups, torch.float32, storage.device)
        network = BitLM(model, parameters, storage)
        parameters.fill(weights(model, self.checkpoint, seed))
        return network, parameters

    def miniature(self) -> Backend:
        small = replace(self.architecture, vocab_size=1024, blocks=self.architecture.blocks[:1])
        return BitBackend(Checkpoint("", {}, bare=True), small)

    def load_for_generation(self, storage: Storage) -> LanguageModel:
        model = self.architecture
        return BitModel(model, weights(model, self.checkpoint, 0), storage.dtype, storage.device)

    def memory(self, resolved: ResolvedPlan, itemsize: int) -> dict[str, int]:
        return costs.memory(self.architecture, resolved, itemsize, resolved.capacity)

    def layer_costs(self, resolved: ResolvedPlan, itemsize: int, lengths: Sequence[int]) -> tuple[float, float]:
        return costs.work(self.architecture, resolved, itemsize, lengths)
