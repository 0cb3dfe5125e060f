"""What hybrid language models have in place of attention."""

from __future__ import annotations

import math

from splice import Unsupported, option_of
from splice_fused import primitives as p
from splice_fused.lower.builder import Builder, number, require
from splice_fused.lower.index import repeated
from splice_fused.lower.rules import MICROSOFT, rule
from splice_fused.primitives import Tensor
from splice_fused.sizes import Size, fixed, product

# Whether the state decays, and whether a token writes only what the state lacks of its value.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


def _heads(b: Builder, x: Tensor, own: Size, wanted: Size) -> Tensor:
    """x as [batch, token, head, size], with each of its `own` heads repeated so that there are `wanted`."""
    require(own > 0 and x.shape[2] % own == 0 and wanted % own == 0, f"{own} heads cannot be shared among {wanted}")
    return repeated(b, b.reshape(x, (*x.shape[:2], own, x.shape[2] // own)), [1, 1, wanted // own, 1], inner=True)


@rule("LinearAttention", domain=MICROSOFT, outputs=2, neutral={"state_window": 0})
def linear_attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str,
    scale: float,
    chunk_size: int,
) -> list[Tensor]:
    """Token by token. `chunk_size` is only a hint for kernels that take several at once."""
    decays, corrects = option_of(_RULES, update_rule, "update_rule")
    given = [query, key, value, *([decay] if decays else []), *([beta] if corrects else [])]
    if not all(x and len(x.shape) == 3 and x.shape[:2] == query.shape[:2] and product(x.shape) != 0 for x in given):
        raise Unsupported("no kernel for inputs that are missing, empty or of different tokens")
    heads, (batch, tokens, _) = max(q_num_heads, kv_num_heads), query.shape
    require(heads % kv_num_heads == 0, f"{kv_num_heads} heads cannot be shared among {heads}")
    q, v = _heads(b, query, q_num_heads, heads), _heads(b, value, kv_num_heads, kv_num_heads)
    size, columns, lead = fixed(q.shape[3]), v.shape[3], (batch, tokens, kv_num_heads)
    k, matrices = _heads(b, key, key.shape[2] // size, kv_num_heads), (batch, kv_num_heads, size, columns)
    factors = b.map(_heads(b, decay, kv_num_heads, kv_num_heads).load().apply("exp")) if decay and decays else None
    require(k.shape[3] == size and (not factors or factors.shape[3] in (1, size)), "its keys' sizes differ")
    require(not past or product(past.shape) == product(matrices), "its past does not match its keys and values")
    inputs = [
        b.reshape(q, (*lead, heads // kv_num_heads, size)),
        k,
        b.expand(factors, (*lead, size)) if factors else b.full(1, (*lead, size)),
        v,
        past or b.full(0, matrices),
    ]
    if beta and corrects:
        require(beta.shape[2] in (1, kv_num_heads), "its beta does not match its heads")
        inputs.append(b.expand(beta, lead))
    count = batch * tokens * heads * columns
    both = b.add(p.Memory(inputs, Tensor((count + product(matrices),), "float32")))
    y = b.reshape(b.slice(both, 0, 0, count), (batch, tokens, heads * columns))
    last = b.reshape(b.slice(both, 0, count, product(matrices)), matrices)
    return [b.map(y.load() * number(scale or 1 / math.sqrt(size))), last]
