"""The gated delta rule: a state matrix for each head, which each token fades, corrects and reads.

    S <- exp(g) S          S <- S + beta k (v - S^T k)^T          o = S^T q / sqrt(size)

S starts at zero in each document. In chunks of tokens, with y the running sum of g inside a chunk, and S the state
that comes in:

    D[i, j] = exp(y[i] - y[j]) for j <= i          e[i] = exp(y[i])          f[j] = D[last, j]
    U = (I + strictly lower(beta K K^T * D))^-1 beta (V - e K S)
    O = (e Q S + (Q K^T * D) U) / sqrt(size)          S' = e[last] S + (f K)^T U

D, e and f are zero wherever they would reach across the start of a document. So chunks need not line up with
documents, and nothing about those is known at compile or capture time. delta_chunks.py has the Triton form.
"""

import torch
from torch import Tensor

from strop.kernels.attention import Layout
from strop.kernels.delta_chunks import SIZES, chunked_delta_rule

_CHUNK = 64


def delta_rule(qkv: Tensor, key_heads: int, beta: Tensor, g: Tensor, layout: Layout) -> Tensor:
    """[tokens, heads, size], from `qkv` [tokens, 2 * key_heads + heads, size] and fp32 beta and g [tokens, heads]."""
    if layout.kernel != "plain" and qkv.shape[2] in SIZES:
        return chunked_delta_rule(qkv, key_heads, beta, g, layout.starts)

    def chunks(x: Tensor) -> Tensor:
        """[tokens, heads, n] to [chunks, heads, _CHUNK, n]."""
        x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -len(x) % _CHUNK))
        return x.unflatten(0, (-1, _CHUNK)).transpose(1, 2)

    tokens, heads = beta.shape
    q, k, v = chunks(qkv.float()).split([key_heads, key_heads, heads], dim=1)
    q, k = (x.repeat_interleave(heads // key_heads, dim=1) for x in (q, k))
    beta, y, starts = chunks(beta[..., None]), chunks(g[..., None]).cumsum(2), chunks(layout.starts[:, None, None])
    index = torch.arange(len(q) * _CHUNK, device=q.device).view(-1, 1, 1, _CHUNK)
    d = (y - y.mT).masked_fill((index < starts) | (index > index.mT), -torch.inf).exp()
    e = y.exp() * (starts < index[..., :1])
    sides = torch.cat([beta * v, beta * e * k], dim=3)
    solved = torch.linalg.solve_triangular(beta * (k @ k.mT) * d, sides, upper=False, unitriangular=True)

    state, outputs = q.new_zeros(heads, q.shape[3], q.shape[3]), []
    for own, of_state, reading, within, writing, kept in zip(
        *solved.chunk(2, dim=3), e * q, q @ k.mT * d, k.mT * d[:, :, -1:], e[:, :, -1:], strict=True
    ):
        u = own - of_state @ state
        outputs.append(reading @ state + within @ u)
        state = kept * state + writing @ u
    return (torch.cat(outputs, dim=1).transpose(0, 1)[:tokens] * q.shape[3] ** -0.5).to(qkv.dtype)
