"""The layers that hybrid and multimodal language models have in place of attention, or around it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splice_torch.faults import positions
from splice_torch.ops.attention import rotary_embedding, split_heads
from splice_torch.ops.scores import repeated
from splice_torch.staging import staged
from splice_torch.table import MICROSOFT, Kind, op, option_of

# Whether the state decays, and whether a token writes only what the state lacks of its value.
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}
_SILU: dict[str, Callable[[Tensor], Tensor]] = dict.fromkeys(["silu", "swish"], functional.silu)
# CausalConvWithState's attributes that only onnxruntime's GPU kernels take, with the values that leave them off.
_GPU_ONLY = {
    "state_window": 0,
    "state_length": 0,
    "state_channels_last": -1,
    "state_update_capacity": 0,
    "input_channels": 0,
    "input_channel_offset": 0,
}
_CHUNK = 64  # Tokens. The work within a chunk grows with their square.
_CHUNK_WITH_DECAY_PER_KEY = 16  # There each pair of tokens has a whole vector of factors.


def _shared(x: Tensor, count: int, among: int) -> Tensor:
    """The `count` heads of x, each repeated so that there are `among` of them."""
    if among % count:
        raise ValueError(f"{count} heads cannot be shared among {among}")
    return repeated(split_heads(x, count), among)


def _required(x: Tensor | None, name: str, query: Tensor) -> Tensor:
    if x is None:
        raise ValueError(f"its update_rule needs the input {name}")
    if x.ndim != 3 or x.shape[1] != query.shape[1]:
        raise ValueError(f"its {name} must have three axes, and a row for each token")
    return x.to(query.dtype)


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, rates: Tensor | None
) -> tuple[Tensor, Tensor]:
    if decay is not None:
        state = state * decay.exp().mT
    state = state.addcmul(k.mT, v if rates is None else (v - k @ state) * rates)
    return q @ state, state


def _several_tokens(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, rates: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What `_one_token` gives for each token in turn, as products of matrices."""
    decay = torch.zeros_like(k[..., :1]) if decay is None else decay
    tokens = torch.arange(k.shape[-2], device=k.device)
    # What is left at token t of the first state, and of what token s wrote. Differences of sums would lose digits.
    of_state = decay.cumsum(-2).exp()
    of_token = torch.where((tokens[:, None] > tokens)[..., None], decay[..., None, :], 0).cumsum(-3).exp()

    def matches(x: Tensor) -> Tensor:
        """How much each row of x reads of what each token up to its own wrote."""
        if decay.shape[-1] == 1:
            return (x @ k.mT * of_token[..., 0]).tril()
        return ((of_token * k[..., None, :, :]) @ x[..., None])[..., 0].tril()

    written = v if rates is None else (v - (k * of_state) @ state) * rates
    # In a product, the zeros above the diagonal would carry a NaN or an infinity back to earlier tokens.
    # So those are taken out, and come back as NaN from their own token on.
    spoilt, clean = (written * 0).cumsum(-2), written.nan_to_num(0, 0, 0)
    if rates is not None:
        overlaps = (matches(k) * rates).nan_to_num(0, 0, 0)
        clean = torch.linalg.solve_triangular(overlaps, clean, upper=False, unitriangular=True)
        written = clean + spoilt
    y = (q * of_state) @ state + matches(q) @ clean + spoilt
    return y, state * of_state[..., -1, :, None] + (k * of_token[..., -1, :, :]).mT @ written


@op("LinearAttention", Kind.HEAVY, domain=MICROSOFT, floats=True, widen=True, neutral={"state_window": 0})
def linear_attention(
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
) -> tuple[Tensor, Tensor]:
    """A chunk of tokens at a time. `chunk_size` is only a hint, and is not used."""
    decays, corrects = option_of(_RULES, update_rule, "update_rule")
    if not (query.ndim == key.ndim == value.ndim == 3 and query.shape[:2] == key.shape[:2] == value.shape[:2]):
        raise ValueError("its query, key and value must each have three axes, and the same tokens")
    batch, count, size = *query.shape[:2], query.shape[2] // q_num_heads
    heads = max(q_num_heads, kv_num_heads)
    # Everything is [batch, head of the state, query that reads it, token, size].
    q = _shared(query, q_num_heads, heads).reshape(batch, kv_num_heads, heads // kv_num_heads, count, size)
    k, v = _shared(key, key.shape[2] // size, kv_num_heads)[:, :, None], split_heads(value, kv_num_heads)[:, :, None]
    decay = split_heads(_required(decay, "decay", query), kv_num_heads)[:, :, None] if decays else None
    rates = _required(beta, "beta", query).mT[:, :, None, :, None] if corrects else None
    shape = batch, kv_num_heads, 1, size, v.shape[-1]
    state = q.new_zeros(shape) if past is None else past.to(q.dtype).reshape(shape)

    step = _CHUNK if decay is None or decay.shape[-1] == 1 else _CHUNK_WITH_DECAY_PER_KEY
    if count == 0:
        y = q.new_zeros(*q.shape[:-1], v.shape[-1])
    elif count <= step:
        y, state = (_one_token if count == 1 else _several_tokens)(state, q, k, v, decay, rates)
    else:
        parts = []
        for chunk in range((count + step - 1) // step):
            tokens = ..., slice(chunk * step, (chunk + 1) * step), slice(None)
            gates = (None if each is None else each[tokens] for each in (decay, rates))
            y, state = _several_tokens(state, q[tokens], k[tokens], v[tokens], *gates)
            parts.append(y)
        y = torch.cat(parts, -2)
    return y.movedim(3, 1).flatten(2) * (scale or size**-0.5), state[:, :, 0]


@op("CausalConvWithState", domain=MICROSOFT, floats=True, widen=True, max_outputs=2, neutral={"ndim": 1, **_GPU_ONLY})
def causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    dilation: int,
    activation: str,
    channels_last: int,
) -> tuple[Tensor, Tensor]:
    activate = option_of({"none": lambda y: y, **_SILU}, activation, "activation")
    if weights.ndim != 3 or weights.shape[1] != 1 or dilation < 1:
        raise ValueError("its weight must be [channels, 1, taps], and its dilation positive")
    batch, (channels, _, taps) = x.shape[0], weights.shape
    history = (taps - 1) * dilation

    def channels_first(tokens: Tensor) -> Tensor:
        return tokens.reshape(*tokens.shape[:2], channels).mT if channels_last else tokens

    def like_x(rows: Tensor) -> Tensor:
        return rows.mT.reshape(batch, rows.shape[2], *x.shape[2:]) if channels_last else rows

    new = channels_first(x)
    old = x.new_zeros(batch, channels, history) if past is None else channels_first(past)
    if new.ndim != 3 or new.shape[1] != channels or old.shape != (batch, channels, history):
        raise ValueError(f"its input must have {channels} channels, and its past_state {history} tokens of them")
    joined, count = torch.cat([old, new], 2), new.shape[2]
    y = x.new_zeros(()) if bias is None else bias.reshape(channels, 1)
    for tap in range(taps):
        y = y.addcmul(joined.narrow(2, tap * dilation, count), weights[:, :, tap])
    return like_x(activate(y)), like_x(joined.narrow(2, count, history))


@op("GatedRMSNorm", domain=MICROSOFT, floats=True, widen=True)
def gated_rms_norm(x: Tensor, scale: Tensor, gate: Tensor, *, epsilon: float, activation: str) -> Tensor:
    activate = option_of({"sigmoid": torch.sigmoid, **_SILU}, activation, "activation")
    rows = x.reshape(x.numel() // scale.shape[0], scale.shape[0])
    y = rows * ((rows * rows).mean(1, keepdim=True) + epsilon).rsqrt() * scale
    return y.reshape(x.shape) * activate(gate)


@op("MRotaryEmbedding", domain=MICROSOFT, floats=True, widen=True)
def multimodal_rotary_embedding(
    x: Tensor,
    ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    mrope_section: list[int],
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    pairs = rotary_embedding_dim // 2 or cos.shape[-1]
    heads = x.shape[1] if x.ndim == 4 else num_heads or x.shape[-1] // max(2 * pairs, 1)
    size = x.shape[-1] if x.ndim == 4 else x.shape[-1] // max(heads, 1)
    if len(mrope_section) != 3 or min(mrope_section) < 0 or not 0 < sum(mrope_section) == pairs <= size // 2:
        raise ValueError(f"mrope_section must be three sizes that add up to {pairs} pairs, which a head must have")
    if ids.shape != (3, x.shape[0], x.shape[-2]):
        raise ValueError("it needs three positions for each token")
    if cos.ndim != 2 or cos.shape != sin.shape or cos.shape[1] < pairs:
        raise ValueError(f"its two tables must be alike, with {pairs} angles for each position")
    # For each pair, which of the three positions turns it.
    if mrope_layout == 0:
        streams = np.repeat([0, 1, 2], mrope_section)
    else:
        streams = np.array([i % 3 if i < 3 * mrope_section[i % 3] else 0 for i in range(sum(mrope_section))])
    rows = positions(ids, cos.shape[0], from_end=False).movedim(0, -1)
    rows = rows.index_select(2, staged(streams.astype(np.int64), x.device))
    cos, sin = (table.gather(0, rows.flatten(0, 1)).reshape(rows.shape) * scale for table in (cos, sin))
    return rotary_embedding(
        x, cos, sin, interleaved=int(interleaved == 1), num_heads=heads, rotary_embedding_dim=2 * pairs
    )
