"""What the inputs and attributes of onnxruntime's attention operators mean, resolved once for every provider."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from splice.contract import Context
from splice.errors import InvalidArgument

if TYPE_CHECKING:
    from onnx_ir import Node

Packing = Literal["separate", "projected", "concatenated", "qkv", "kv"]
MaskForm = Literal["lengths", "ends_and_starts", "keys", "pairs"]

_MASK_FILLER = -10000.0
_SCORES_OUTPUTS: dict[int, Literal["logits", "weights"]] = {1: "logits", 2: "weights"}
_SINKS_INPUT = 11  # GroupQueryAttention's. The other operators have fewer inputs.


@dataclass(frozen=True)
class Rotation:
    """A rotary embedding, which turns the first `pairs` pairs of values in each head."""

    cos: Any
    sin: Any
    """Both are [position, `pairs` or more]."""
    pairs: int
    interleaved: bool
    """Whether value 2i is paired with 2i + 1. If not, i is paired with i + `pairs`."""
    positions: Any = None
    """[batch, token]: the rows of `cos` and `sin` to take. In a first prompt (see `last_positions`) only the very first
    is read, and all sequences count on from it."""
    start: Any = None
    """One number, from which the tokens' positions count. Without it or `positions`, they are places in the cache."""


@dataclass(frozen=True)
class AttentionForm:
    """A node's inputs by their roles, and its settings. An input that the node does not have is None.

    The scores, [batch, head, query, key], are Q @ K.T * `scale`. They are capped, `attention_bias` and the mask are
    added, and their softmax weights V. The result has its heads joined: [batch, query, hidden].
    """

    query: Any
    heads: int
    kv_heads: int
    """The heads of K and V. Each serves `heads // kv_heads` neighbouring heads of Q."""
    key: Any = None
    value: Any = None
    packing: Packing = "separate"
    """Where Q, K and V are.

    separate: in `query`, `key` and `value`, each [batch, token, hidden] or [batch, head, token, size].
    projected: side by side in `query @ weights + bias`, in the columns that `columns` gives.
    concatenated: in `query`, [batch, token, hidden], which holds the heads of Q, then of K, then of V.
    qkv: in `query`, [batch, token, head, 3, size].
    kv: Q as if separate, and K and V in `key`, [batch, token, head, 2, size].
    """
    weights: Any = None
    bias: Any = None
    columns: Sequence[tuple[int, int] | None] = (None, None, None)
    """Where the parts of Q, K and V start and stop in the projection, or else in `bias`. None where there is none."""

    past: Any = None
    """`past_key` and `past_value`, stacked. The node then gives its present keys and values stacked too."""
    past_key: Any = None
    past_value: Any = None
    """Both are [batch, head, token, size]. The new keys and values follow them."""
    last_positions: Any = None
    """[batch]: the place of each sequence's last token in the cache. What the past holds from the new tokens' places
    on is dropped, and keys after the last are hidden. A first prompt, which has `total_length` tokens, starts at 0.
    With no new keys, the past holds those of the queries already, and is read as it is."""
    total_length: Any = None
    """One number, which comes with `last_positions`: the length of the longest sequence, past included."""
    rotation: Rotation | None = None
    """What turns Q and the new keys."""

    scale: float | None = None
    """None stands for 1 / sqrt(size), with the size of Q's heads."""
    softcap: float | None = None
    """If set, a score s becomes softcap * tanh(s / softcap)."""
    attention_bias: Any = None
    mask: Any = None
    mask_form: MaskForm | None = None
    """Which keys `mask` shows.

    lengths: those before `mask[b]`. Numbers after the first `batch` are ignored.
    ends_and_starts: those from `mask[batch + b]` to before `mask[b]`.
    keys: those for which `mask[b, key]` is positive.
    pairs: those for which `mask[b, query, key]` is positive.
    """
    mask_filler: float = _MASK_FILLER
    """What is added to the score of a key that `mask` hides."""
    causal: bool = False
    """Whether a query sees no key after its own place. Without `last_positions`, the first query's place is just
    after the past, and the last query sees every key."""
    window: int | None = None
    """If set, a query sees only this many keys, its own included."""
    sinks: Any = None
    """[head]: one more score that takes part in the softmax, and has no value."""
    zero_sink: bool = False
    """Whether, without `sinks`, there is such a score of 0."""

    bidirectional: bool = False
    """An extra: whether, in spite of `last_positions`, a query sees the keys after its own. `causal` is then false."""
    rolling: bool = False
    """An extra: whether the cache keeps its length C, and holds only the latest keys. Of n keys it has dropped the
    first G * ceil(max(n - C, 0) / G), where G = C - `window` + 1, and has the others from its start. Queries see their
    whole window all the same, and `attention_bias` has a column for each of the `total_length` keys."""
    norms: Sequence[tuple[Any, float]] = ()
    """An extra: the weights and epsilon of an RMS norm of each head, before `rotation`; for Q, then for K."""
    cache_scales: Sequence[Any] = ()
    """An extra: for K, then for V, one scale or one for each value of each head. The cache holds the values over their
    scales, rounded: as int8, or as uint8 with two to a byte, each plus 8 and the first in the low half."""
    new_lengths: Any = None
    """An extra, [batch]: how many of the new tokens are not padding. There is then no first prompt."""
    past_used: Any = None
    """An extra, one number: how many of the past's keys count. In the present, the new ones follow those."""
    beams: Any = None
    """An extra, [batch / beams, beams, key]: for a lone query, the beam whose past holds each key. See `past_used`."""
    scores_output: Literal["logits", "weights"] | None = None
    """An extra: the fourth output, which is what goes into the softmax, or what comes out."""

    @property
    def past_length(self) -> Any:
        """How many keys the past holds."""
        past = self.past_key if self.past is None else self.past
        return 0 if past is None else past.shape[-2]


def read_attention(op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> AttentionForm:
    """The form of a com.microsoft Attention, MultiHeadAttention, GroupQueryAttention or RotaryEmbedding.

    The inputs are the provider's own tensors, of which only `shape` is read. Sizes are ints, or a provider's symbols
    with the arithmetic and comparisons of ints. A RotaryEmbedding has only `query`, `heads` and `rotation`.
    """
    return _OPERATORS[op_type].read(attributes, *inputs)


def check_attention(node: Node, ctx: Context, *, sinks: bool = True, extras: Collection[str] = ()) -> str | None:
    """The reason to decline one of those nodes, if it has something that its `AttentionForm` would not describe.

    A provider whose softmax has no sinks passes `sinks=False`. It lists in `extras` those that it implements of the
    fields that the form calls extras. A node that needs another is declined.
    """
    inputs, attributes = ctx.inputs(node), ctx.attributes(node)
    if reason := undescribed(node.op_type, inputs, attributes, extras):
        return reason
    has_sinks = any(inputs[_SINKS_INPUT : _SINKS_INPUT + 1]) or _has_zero_sink(attributes)
    if has_sinks and not sinks:
        return "a softmax with sinks (head_sink or smooth_softmax) is not implemented"
    return None


def undescribed(
    op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any], extras: Collection[str] = ()
) -> str | None:
    """A sentence on the first input or attribute that `read_attention` does not know, or that needs another extra."""
    operator = _OPERATORS[op_type]
    if len(inputs) > operator.max_inputs:
        return f"only the first {operator.max_inputs} inputs of {op_type} are implemented"
    known, neutral = operator.attributes.split(), dict(operator.neutral)
    for name, extra in operator.extras.items():
        if name in extras:
            known += extra.switches
            continue
        neutral.update(extra.switches)
        for position in extra.inputs:
            if position < len(inputs) and inputs[position] is not None:
                return f"input {position} of {op_type} is not implemented"
    for name, setting in attributes.items():
        if name in neutral:
            if setting != neutral[name]:
                return f"its attribute {name!r} is implemented only as {neutral[name]!r}"
        elif name not in known:
            return f"its attribute {name!r} is not implemented"
    return None


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidArgument(problem)


def _scoring(attributes: Mapping[str, Any], query: Any, mask: Any, attention_bias: Any) -> dict[str, Any]:
    """The fields that Attention and MultiHeadAttention have in common."""
    if mask is not None and len(mask.shape) == 2 and mask.shape[1] == 1:  # It treats all keys alike.
        mask = None
    return {
        "heads": attributes["num_heads"],
        "kv_heads": attributes["num_heads"],
        "scale": attributes.get("scale") or None,
        "attention_bias": attention_bias,
        "mask": mask,
        "mask_form": None if mask is None else _mask_form(mask.shape, query.shape[0]),
        "mask_filler": attributes.get("mask_filter_value", _MASK_FILLER),
        "causal": attributes.get("unidirectional") == 1,
    }


def _mask_form(shape: Sequence[int], batch: int) -> MaskForm:
    _require(1 <= len(shape) <= 3, "its mask must have one, two or three axes")
    if len(shape) > 1:
        return "keys" if len(shape) == 2 else "pairs"
    if shape[0] == batch or shape[0] == 3 * batch + 2:  # The longer one adds offsets for GPU kernels.
        return "lengths"
    _require(shape[0] == 2 * batch, "its mask must hold one or two numbers for each sequence")
    return "ends_and_starts"


def _attention(
    attributes: Mapping[str, Any],
    x: Any,
    weights: Any,
    bias: Any = None,
    mask: Any = None,
    past: Any = None,
    attention_bias: Any = None,
) -> AttentionForm:
    _require(len(x.shape) == 3 and len(weights.shape) == 2, "its input must have three axes, and its weights two")
    _require(past is None or (len(past.shape) == 5 and past.shape[0] == 2), "its past must hold keys and values")
    width = weights.shape[1]
    widths = attributes.get("qkv_hidden_sizes") or [width // 3] * 3
    if len(widths) != 3 or any(each <= 0 for each in widths) or sum(widths) != width:
        raise InvalidArgument(f"queries, keys and values of widths {widths} do not split weights of {width} columns")
    keys_start, values_start = widths[0], widths[0] + widths[1]
    columns = (0, keys_start), (keys_start, values_start), (values_start, width)
    scoring = _scoring(attributes, x, mask, attention_bias)
    return AttentionForm(x, packing="projected", weights=weights, bias=bias, columns=columns, past=past, **scoring)


def _multi_head(
    attributes: Mapping[str, Any],
    query: Any,
    key: Any = None,
    value: Any = None,
    bias: Any = None,
    mask: Any = None,
    attention_bias: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    past_used: Any = None,
    beams: Any = None,
) -> AttentionForm:
    packing = _multi_head_packing([0 if x is None else len(x.shape) for x in (query, key, value)])
    columns: list[tuple[int, int] | None] = [None, None, None]
    if bias is not None:
        _require(len(bias.shape) == 1, "its bias must be a vector")
        width = query.shape[2] if len(query.shape) == 3 else attributes["num_heads"] * query.shape[-1]
        columns = [(0, width), (width, 2 * width), (2 * width, bias.shape[0])]
        for i, x in ((1, key), (2, value)):
            if x is not None and len(x.shape) == 4:  # It comes from a cache, and has its bias already.
                columns[i] = None
    if past_key is None or past_value is None:
        past_key = past_value = past_used = None
    return AttentionForm(
        query,
        key=key,
        value=value,
        packing=packing,
        bias=bias,
        columns=tuple(columns),
        past_key=past_key,
        past_value=past_value,
        past_used=past_used,
        beams=None if past_used is None else beams,
        **_scoring(attributes, query, mask, attention_bias),
    )


def _multi_head_packing(ranks: Sequence[int]) -> Packing:
    """The packing, from the ranks of query, key and value. An absent one counts as 0."""
    match ranks:
        case [3 | 4, 3 | 4, 3 | 4]:
            return "separate"
        case [3 | 4, 5, 0]:
            return "kv"
        case [5, 0, 0]:
            return "qkv"
    raise InvalidArgument("its query, key and value must each have three or four axes, or be packed in five")


def _group_query(
    attributes: Mapping[str, Any],
    query: Any,
    key: Any,
    value: Any,
    past_key: Any,
    past_value: Any,
    last_positions: Any,
    total_length: Any,
    cos: Any = None,
    sin: Any = None,
    positions: Any = None,
    attention_bias: Any = None,
    sinks: Any = None,
    key_scale: Any = None,
    value_scale: Any = None,
    query_norm: Any = None,
    key_norm: Any = None,
    new_lengths: Any = None,
) -> AttentionForm:
    concatenated = key is None or value is None
    sources = [query] if concatenated else [query, key, value]
    _require(all(len(x.shape) == 3 for x in sources), "its query, key and value must each have three axes")
    heads, kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
    rotation = None
    if attributes.get("do_rotary") == 1:
        _require(cos is not None and sin is not None, "with do_rotary, it needs cos_cache and sin_cache")
        pairs = _table_width(cos)
        _check_turned(pairs, pairs, query.shape[2] // (heads + 2 * kv_heads if concatenated else heads))
        rotation = Rotation(cos, sin, pairs, attributes.get("rotary_interleaved") == 1, positions)
    window, softcap = attributes.get("local_window_size", -1), attributes.get("softcap", 0)
    causal, rolling = attributes.get("causal", 1) != 0, attributes.get("sliding_window_cache") == 1
    _require(causal or window < 0, "with causal = 0, it can have no local_window_size")
    if rolling:
        _check_rolling(past_key, past_value, window)
    return AttentionForm(
        query,
        heads=heads,
        kv_heads=kv_heads,
        key=key,
        value=value,
        packing="concatenated" if concatenated else "separate",
        past_key=past_key,
        past_value=past_value,
        last_positions=last_positions,
        total_length=total_length,
        rotation=rotation,
        scale=attributes.get("scale") or None,
        softcap=softcap if softcap > 0 else None,
        attention_bias=attention_bias,
        causal=causal,
        window=window if window >= 0 else None,
        sinks=sinks,
        zero_sink=_has_zero_sink(attributes),
        bidirectional=not causal,
        rolling=rolling,
        norms=_norms(attributes, query_norm, key_norm),
        cache_scales=_cache_scales(attributes, key_scale, value_scale),
        new_lengths=new_lengths,
        scores_output=_SCORES_OUTPUTS.get(attributes.get("qk_output", 0)),
    )


def _check_rolling(past_key: Any, past_value: Any, window: int) -> None:
    _require(window > 0, "with sliding_window_cache, it needs a positive local_window_size")
    fits = all(x is not None and len(x.shape) == 4 and x.shape[2] >= window for x in (past_key, past_value))
    _require(
        fits,
        f"with sliding_window_cache, its past keeps one length, which must be at least the window's {window}. "
        f"Start with zeros of that length, not with an empty past",
    )


def _norms(attributes: Mapping[str, Any], query_norm: Any, key_norm: Any) -> Sequence[tuple[Any, float]]:
    if query_norm is None and key_norm is None:
        return ()
    _require(query_norm is not None and key_norm is not None, "it needs both q_norm_weight and k_norm_weight, or none")
    _require(len(query_norm.shape) == len(key_norm.shape) == 1, "its q_norm_weight and k_norm_weight must be vectors")
    shared = attributes.get("qk_norm_epsilon", 1e-6)
    return (
        (query_norm, attributes.get("q_norm_epsilon") or shared),
        (key_norm, attributes.get("k_norm_epsilon") or shared),
    )


def _cache_scales(attributes: Mapping[str, Any], key_scale: Any, value_scale: Any) -> Sequence[Any]:
    quantized = [attributes.get(name, "NONE") != "NONE" for name in ("k_quant_type", "v_quant_type")]
    if not any(quantized):
        return ()
    _require(all(quantized), "its keys and values must both be quantised, or neither")
    _require(key_scale is not None and value_scale is not None, "a quantised cache needs k_scale and v_scale")
    return key_scale, value_scale


def _has_zero_sink(attributes: Mapping[str, Any]) -> bool:
    return attributes.get("smooth_softmax") == 1


def _table_width(cos: Any) -> int:
    _require(len(cos.shape) == 2 and cos.shape[1] > 0, "its cosines must be a matrix, with a row for each position")
    return cos.shape[1]


def _check_turned(pairs: int, width: int, size: int) -> None:
    _require(2 * pairs <= size, f"it turns {pairs} pairs of values, and a head has only {size} values")
    _require(pairs <= width, f"it turns {pairs} pairs of values, and its table has only {width} angles for a position")


def _rotary(attributes: Mapping[str, Any], x: Any, positions: Any, cos: Any, sin: Any) -> AttentionForm:
    _require(len(x.shape) in (3, 4), "its input must have three or four axes")
    width = _table_width(cos)
    heads = x.shape[1] if len(x.shape) == 4 else attributes.get("num_heads") or x.shape[2] // (2 * width)
    turned = attributes.get("rotary_embedding_dim")
    pairs = turned // 2 if turned else width
    _require(heads > 0, f"its table of {width} angles turns more values than the {x.shape[-1]} of a token")
    _check_turned(pairs, width, x.shape[3] if len(x.shape) == 4 else x.shape[2] // heads)
    interleaved = attributes.get("interleaved") == 1
    if len(positions.shape) == 2 and positions.shape[1] == x.shape[-2]:
        rotation = Rotation(cos, sin, pairs, interleaved, positions=positions)
    else:
        _require(all(size == 1 for size in positions.shape), "it needs one position, or one for each token")
        rotation = Rotation(cos, sin, pairs, interleaved, start=positions)
    return AttentionForm(x, heads, heads, rotation=rotation)


@dataclass(frozen=True)
class _Extra:
    """How a node asks for a field that not every provider implements."""

    inputs: Sequence[int] = ()
    switches: Mapping[str, Any] = field(default_factory=dict)
    """Attributes, each with the value that leaves it off."""


@dataclass(frozen=True)
class _Operator:
    read: Callable[..., AttentionForm]
    max_inputs: int
    attributes: str
    """The attributes that may have any value: those that `read` reads, and those that make no difference."""
    neutral: Mapping[str, Any]
    """The attributes that turn on what is not implemented, each with the value that leaves it off."""
    extras: Mapping[str, _Extra] = field(default_factory=dict)
    """By their fields in the form."""


_SCORING = "num_heads scale mask_filter_value unidirectional"
_OPERATORS = {
    "Attention": _Operator(
        _attention,
        max_inputs=6,
        attributes=f"{_SCORING} qkv_hidden_sizes rotary_embedding_dim",
        neutral={"do_rotary": 0, "past_present_share_buffer": 0},
    ),
    "MultiHeadAttention": _Operator(
        _multi_head,
        max_inputs=10,
        attributes=_SCORING,
        neutral={},
        extras={"past_used": _Extra([8]), "beams": _Extra([9])},
    ),
    "GroupQueryAttention": _Operator(
        _group_query,
        max_inputs=17,
        attributes="""
            num_heads kv_num_heads scale softcap smooth_softmax local_window_size do_rotary rotary_interleaved
            kv_cache_bit_width qk_norm_epsilon q_norm_epsilon k_norm_epsilon
        """,
        neutral={},
        extras={
            "bidirectional": _Extra(switches={"causal": 1}),
            "rolling": _Extra(switches={"sliding_window_cache": 0}),
            "norms": _Extra([14, 15]),
            "cache_scales": _Extra([12, 13], {"k_quant_type": "NONE", "v_quant_type": "NONE"}),
            "new_lengths": _Extra([16]),
            "scores_output": _Extra(switches={"qk_output": 0}),
        },
    ),
    "RotaryEmbedding": _Operator(
        _rotary,
        max_inputs=4,
        attributes="num_heads rotary_embedding_dim interleaved scale is_packed_batching",
        neutral={},
    ),
}
