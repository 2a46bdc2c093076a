"""Weights in four bits, and their expansion.

    weight[i] = codebook[index[i]] * scale[i // group]          i runs over the flattened matrix

The scales are floats, or are themselves coded in eight bits, as bitsandbytes codes them:

    scale[g] = table[code[g]] * block_scale[g // SCALE_BLOCK] + offset
"""

from dataclasses import dataclass

import torch
from torch import Tensor

SCALE_BLOCK = 256


@dataclass(frozen=True)
class CodedScales:
    codes: Tensor  # uint8, one a group
    table: Tensor  # fp32, 256 entries
    block_scales: Tensor  # fp32, one for each SCALE_BLOCK groups
    offset: Tensor  # fp32, one value

    def decode(self) -> Tensor:
        blocks = self.block_scales.repeat_interleave(SCALE_BLOCK)[: len(self.codes)]
        return self.table[self.codes.int()] * blocks + self.offset


@dataclass(frozen=True)
class Packed:
    shape: tuple[int, int]
    indices: Tensor  # uint8, two a byte, the first in the high half; padded to whole groups
    codebook: Tensor  # fp32, 16 entries
    group: int
    scales: Tensor | CodedScales


def expand_plain(packed: Packed) -> Tensor:
    """The matrix, in fp32."""
    scales = packed.scales.decode() if isinstance(packed.scales, CodedScales) else packed.scales
    indices = torch.stack([packed.indices >> 4, packed.indices & 15], dim=1)
    groups = packed.codebook[indices.view(-1, packed.group).int()] * scales[:, None]
    return groups.flatten()[: packed.shape[0] * packed.shape[1]].view(packed.shape)
