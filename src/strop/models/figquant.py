"""FigQuant: four-bit weights with a codebook learned for each matrix.

`pack_classic` is the algorithm that the Little Fig project published. `pack_figquant` stores what NF4 stores, and
chooses it with more care: each group takes the best of 64 scales, of either sign, and the codebook is fitted to the
groups so scaled. "Best" is not the plain squared error. On SmolLM2 and GPT-2, the weights that a model's output depends
on most are the very large and the very small, and those in columns of small weights, so errors there count for more.

A run's base weights are rebuilt from the checkpoint, perhaps on another machine, so the result may not depend on the
device, and any change to it needs a new format name. Hence every sum here is of whole numbers, whose order is
immaterial, and all else is a comparison or one IEEE operation. (CUDA divides by a Python number by multiplying with its
reciprocal: such a divisor must be a power of two.)
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from strop.kernels.fourbit import SCALE_BLOCK, CodedScales, Packed
from strop.models.nf4 import GROUP, TINY, in_rows, levels, midpoints, normalised, slices, two_a_byte

CLASSIC_GROUP = 128
SAMPLE_GROUPS = 2048  # that the codebook is fitted on; eight times as many gain nothing
SAMPLE_ROWS = 1024  # at most, that the columns are sized on
ROUNDS = 6  # of choosing the sample's scales and then moving the codebook
MOST_IMPORTANCE = 64
SEARCH_CELLS = 256  # from 0 to 1, in the table of errors
FIT_CELLS = 2**13  # from 0 to 1, in the histogram for k-means, which spans -2 to 2

# The scales that a group tries, over its largest magnitude.
RATIOS = [sign * (0.8 + step / 64) for sign in (1, -1) for step in range(32)]
# A coded scale over the largest in its block. The steps are under 2% at the top, where most scales lie, and widen so
# that the neighbours of an outlier a thousand times their size still find one.
MAGNITUDES = [math.exp(-step / 60 - 6 * (step / 127) ** 8) for step in range(128)]


def pack_figquant(weight: Tensor) -> Packed:
    weight = weight.contiguous()
    ratios, table = _constants(weight.device)
    importance = _column_importance(weight).expand_as(weight).contiguous()
    codebook = _fitted(_sample(weight), _sample(importance), ratios)
    errors = _errors(codebook, ratios)
    parts = zip(slices(weight, GROUP), slices(importance, GROUP), strict=True)
    scales = _coded(torch.cat([_best_scales(*part, errors, ratios) for part in parts]), table)
    return _packed(weight, codebook, GROUP, scales)


def pack_classic(weight: Tensor) -> Packed:
    histogram, peaks = _empty_histogram(weight.device), []
    for groups in slices(weight, CLASSIC_GROUP):
        scaled, peak = normalised(groups)
        _count(histogram, scaled, torch.ones_like(peak))
        peaks.append(peak)
    codebook = _k_means(levels(weight.device), histogram, rounds=8, keep_zero=False)
    codebook = codebook.index_fill(0, codebook.abs().argmin(0, keepdim=True), 0)
    return _packed(weight, codebook, CLASSIC_GROUP, torch.cat(peaks))


def _packed(weight: Tensor, codebook: Tensor, group: int, scales: Tensor | CodedScales) -> Packed:
    """Each weight rounded to the nearest value that the codebook and its group's scale, as stored, can give."""
    divisors = scales.decode() if isinstance(scales, CodedScales) else scales
    bounds, indices, done = midpoints(codebook), [], 0
    for groups in slices(weight, group):
        scaled = groups.float() / divisors[done : done + len(groups), None]
        indices.append(two_a_byte(torch.bucketize(scaled, bounds, out_int32=True)))
        done += len(groups)
    rows, columns = weight.shape
    return Packed((rows, columns), torch.cat(indices), codebook, group, scales)


def _column_importance(weight: Tensor) -> Tensor:
    """From 1 up: 2 for a column of average size, rising with the fourth power of how much smaller one is."""
    sizes = weight[:: math.ceil(len(weight) / SAMPLE_ROWS)].abs().float()
    sums = (sizes / sizes.amax().clamp(min=TINY)).mul_(2**24).int().sum(0)
    smallness = sums.sum().float() / (sums.clamp(min=1) * len(sums)).float()
    squared = smallness * smallness
    return (2 * squared * squared).round().clamp(1, MOST_IMPORTANCE).to(torch.uint8)


def _errors(codebook: Tensor, ratios: Tensor) -> Tensor:
    """[cell, ratio]: what it costs to round the value of that cell, with that ratio as its scale."""
    values = torch.arange(-SEARCH_CELLS, SEARCH_CELLS + 1, device=codebook.device).float()[:, None] / SEARCH_CELLS
    errors = values - codebook[torch.bucketize(values / ratios, midpoints(codebook))] * ratios
    costs = errors * errors * (1 + values * values)
    # Whole numbers, so small that fp32 holds a group's sum exactly.
    return (costs * 2**16).round().clamp(max=2**24 // GROUP // MOST_IMPORTANCE)


def _best_scales(groups: Tensor, importance: Tensor, errors: Tensor, ratios: Tensor) -> Tensor:
    scaled, peaks = normalised(groups)
    # One pass over the weights prices every scale: a group's costs are the sum of its weights' rows of the table.
    cells = _cells(scaled, SEARCH_CELLS, reach=1)
    costs = embedding_bag(cells, errors, mode="sum", per_sample_weights=importance.float())
    return peaks * ratios[costs.argmin(1)]


def _cells(values: Tensor, per_unit: int, reach: int) -> Tensor:
    """The nearest of evenly spaced points from -reach to reach, counted from the first."""
    return (values * per_unit).add_(reach * per_unit + 0.5).int().clamp_(0, 2 * reach * per_unit)


def _coded(scales: Tensor, table: Tensor) -> CodedScales:
    scaled, peaks = normalised(in_rows(scales, SCALE_BLOCK))
    codes = torch.bucketize(scaled.flatten()[: len(scales)], midpoints(table), out_int32=True)
    return CodedScales(codes.to(torch.uint8), table, peaks, peaks.new_zeros(()))


def _sample(matrix: Tensor) -> Tensor:
    groups = in_rows(matrix.flatten(), GROUP)
    # A prime stride never comes back to a group, and never falls in step with the rows.
    return groups[torch.arange(min(SAMPLE_GROUPS, len(groups)), device=matrix.device) * 2654435761 % len(groups)]


def _fitted(groups: Tensor, importance: Tensor, ratios: Tensor) -> Tensor:
    groups, codebook = groups.float(), levels(groups.device)
    # A group counts by its scale squared, as its error does; but no outlier in the sample gets the codebook to itself.
    cap = (4 * groups.abs().amax(1).sort().values[len(groups) // 2]).clamp(min=TINY)
    values = _fit_cells(groups.device).float() / FIT_CELLS
    emphasis = (8 + 24 * (1 + 44 * values * values).reciprocal()).long()  # four times as much at zero as far from it
    for _ in range(ROUNDS):
        scales = _best_scales(groups, importance, _errors(codebook, ratios), ratios)
        share = (scales.abs() / cap).clamp(max=1)
        histogram = _empty_histogram(groups.device)
        _count(histogram, groups / scales[:, None], share * share * 2**18)
        codebook = _k_means(codebook, histogram * emphasis, rounds=3, keep_zero=True)
    return codebook


def _fit_cells(device: torch.device) -> Tensor:
    return torch.arange(-2 * FIT_CELLS, 2 * FIT_CELLS + 1, device=device)


def _empty_histogram(device: torch.device) -> Tensor:
    return torch.zeros(4 * FIT_CELLS + 1, dtype=torch.int64, device=device)


def _count(histogram: Tensor, scaled: Tensor, counts: Tensor) -> None:
    """Enter each value of `scaled` as many times as `counts` says for its row."""
    cells = _cells(scaled, FIT_CELLS, reach=2)
    histogram.index_add_(0, cells.flatten(), counts.long()[:, None].expand_as(cells).flatten())


def _k_means(codebook: Tensor, histogram: Tensor, rounds: int, keep_zero: bool) -> Tensor:
    cells = _fit_cells(codebook.device)
    values = cells.float() / FIT_CELLS
    # In one dimension a cluster is a range of cells, so its sums are differences of running sums.
    running = pad(torch.stack([histogram.cumsum(0), (histogram * cells).cumsum(0)]), (1, 0))
    free = codebook != 0 if keep_zero else True
    for _ in range(rounds):
        starts = pad(torch.searchsorted(values, midpoints(codebook)), (1, 0))
        count, total = running[:, starts].diff(append=running[:, -1:]).float()
        codebook = torch.where((count > 0) & free, total / count / FIT_CELLS, codebook)
    return codebook


@cache  # a copy to the card makes the host wait
def _constants(device: torch.device) -> tuple[Tensor, Tensor]:
    """The ratios, and the 256 levels of a coded scale."""
    table = sorted([*MAGNITUDES, 0, *(-magnitude for magnitude in MAGNITUDES[:-1])])
    ratios = torch.tensor(RATIOS, dtype=torch.float32, device=device)
    return ratios, ratios.new_tensor(table)
