"""Tiny random models that generate text, with subgraphs laid out as onnxruntime's conversion tools write them.

Each has one layer of real attention, so a wrong cache, mask or position changes the logits.
"""

import numpy as np
import onnx
import onnx.parser

from support.models import graph, ints, normal

VOCABULARY, EOS, PAD, START = 24, 3, 0, 4

_GREEDY = "input_ids max_length min_length repetition_penalty vocab_mask prefix_vocab_mask attention_mask"
_BEAMS = (
    "input_ids max_length min_length num_beams num_return_sequences length_penalty repetition_penalty vocab_mask "
    "prefix_vocab_mask attention_mask decoder_input_ids logits_processor"
)
_INPUTS = {
    "GreedySearch": _GREEDY,
    "Sampling": f"{_GREEDY} presence_mask seed",
    "BeamSearch": _BEAMS,
    "WhisperBeamSearch": f"{_BEAMS} cross_qk_layer_head extra_decoding_ids temperature",
}


def _weights(vocabulary):
    squares = {name: normal(8, 8, seed=seed) / 2 for seed, name in enumerate(["wq", "wk", "wv", "ck", "cv"])}
    bias = np.where(np.arange(vocabulary) == EOS, 2, 0).astype(np.float32)  # So that some sequences end.
    return {
        **squares,
        "places": normal(64, 8),
        "head": normal(8, vocabulary) / 2,
        "bias": bias,
        "split": ints(0, 0, 2, 4),
        "merge": ints(0, 0, 8),
        "middle": ints(1, 2),
        "front": ints(0),
        "zero": np.int64(0),
        "one": np.int64(1),
        "unit": np.float32(1),
        "far": np.float32(1e4),
    }


def _heads(y, x, weight):
    return f"{y}_a = MatMul({x}, {weight}) {y}_b = Reshape({y}_a, split) {y} = Transpose<perm = [0, 2, 1, 3]>({y}_b) "


def _attend(y, x, key, value, mask):
    """y = x + attention, over the places that `mask` marks."""
    masking = f"{y}_s = Identity({y}_p)"
    if mask:
        masking = f"""{y}_f = Cast<to = 1>({mask}) {y}_g = Sub({y}_f, unit) {y}_h = Mul({y}_g, far)
            {y}_i = Unsqueeze({y}_h, middle) {y}_s = Add({y}_p, {y}_i)"""
    return f"""{_heads(f"{y}_q", x, "wq")} {y}_k = Transpose<perm = [0, 1, 3, 2]>({key})
        {y}_p = MatMul({y}_q, {y}_k) {masking} {y}_w = Softmax({y}_s) {y}_o = MatMul({y}_w, {value})
        {y}_t = Transpose<perm = [0, 2, 1, 3]>({y}_o) {y}_m = Reshape({y}_t, merge) {y} = Add({x}, {y}_m) """


_LOGITS = "product = MatMul(y, head) logits = Add(product, bias)"


def _subgraph(inputs, outputs, body, vocabulary):
    made = onnx.parser.parse_graph(f"subgraph ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}")
    made.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), n) for n, w in _weights(vocabulary).items())
    return made


def _caches(tense, kind, length):
    return [f"float[B, 2, {length}, 4] {tense}_{part}_{kind}_0" for part in ("key", "value")]


def gpt_decoder(vocabulary=VOCABULARY, logits=_LOGITS):
    inputs = ["int32[B, S] input_ids", "int32[B, S] position_ids", "int32[B, T] attention_mask"]
    body = f"""word = Gather(words, input_ids) place = Gather(places, position_ids) x = Add(word, place)
        {_heads("k", "x", "wk")} {_heads("v", "x", "wv")} old_k = Gather(past_0, zero) old_v = Gather(past_0, one)
        keys = Concat<axis = 2>(old_k, k) values = Concat<axis = 2>(old_v, v)
        k5 = Unsqueeze(keys, front) v5 = Unsqueeze(values, front) present_0 = Concat<axis = 0>(k5, v5)
        {_attend("y", "x", "keys", "values", "attention_mask")} {logits}"""
    outputs = [f"float[B, S, {vocabulary}] logits", "float[2, B, 2, T, 4] present_0"]
    return _subgraph([*inputs, "float[2, B, 2, P, 4] past_0"], outputs, body, vocabulary)


def gpt():
    return {"decoder": gpt_decoder()}


def _decode(ids, cross, mask, first, extra=""):
    body = f"x = Gather(words, {ids}) "
    for part, weight in (("key", "wk"), ("value", "wv")):
        pieces = part if first else f"past_{part}_self_0, {part}"
        body += f"{_heads(part, 'x', weight)} present_{part}_self_0 = Concat<axis = 2>({pieces}) "
    body += _attend("a", "x", "present_key_self_0", "present_value_self_0", None)
    body += _attend("b", "a", f"{cross}_key_cross_0", f"{cross}_value_cross_0", mask)
    return f"{body} {extra or 'y = Identity(b)'} {_LOGITS}"


def encoder_decoder(audio=False, encoder_decodes=True, hidden_states=False, length="1", vocabulary=VOCABULARY):
    """T5's subgraphs, or Whisper's if `audio`. `length` is the size that the decoder declares for its tokens."""
    mask = None if audio else "encoder_attention_mask"
    masks = [] if audio else [f"int32[B, E] {mask}"]
    inputs = ["float[B, 8, E] encoder_input_ids" if audio else "int32[B, E] encoder_input_ids", *masks]
    embed = "Transpose<perm = [0, 2, 1]>(encoder_input_ids)" if audio else "Gather(words, encoder_input_ids)"
    body = f"encoder_hidden_states = {embed} " + _heads("present_key_cross_0", "encoder_hidden_states", "ck")
    body += _heads("present_value_cross_0", "encoder_hidden_states", "cv")
    logits, hidden = f"float[B, S, {vocabulary}] logits", "float[B, E, 8] encoder_hidden_states"
    outputs = _caches("present", "cross", "E")
    if encoder_decodes:
        inputs.append("int32[B, S] decoder_input_ids")
        outputs = [logits, hidden, *_caches("present", "self", "S"), *outputs]
        body += _decode("decoder_input_ids", "present", mask, first=True)
    pasts = [*_caches("past", "self", "P"), *_caches("past", "cross", "E")]
    extra = "mean = ReduceMean<axes = [1]>(encoder_hidden_states) y = Add(b, mean)" if hidden_states else ""
    decoder = _subgraph(
        [f"int32[B, {length}] input_ids", *masks, *([hidden] if hidden_states else []), *pasts],
        [logits, *_caches("present", "self", "T")],
        _decode("input_ids", "past", mask, first=False, extra=extra),
        vocabulary,
    )
    settings = {"model_type": 2 if audio else 1, "decoder_start_token_id": START}
    return {"encoder": _subgraph(inputs, outputs, body, vocabulary), "decoder": decoder, **settings}


def search(op_type, feeds, outputs="sequences", vocabulary=VOCABULARY, **attributes):
    """A model of one search, whose inputs are those that `feeds` names. An output `_` is left out."""
    feeds = {"min_length": np.int32([0]), **feeds}  # onnxruntime needs it, though its schema does not.
    feeds = {f"{name}_": x for name, x in feeds.items()}  # The subgraphs have inputs of the same names.
    names = [name.strip("_") for name in outputs.split()]
    words = normal(vocabulary, 8)  # What the subgraphs share belongs to the outer graph.
    data = graph("", feeds, " ".join(filter(None, names)), opset=17, dynamic=True, words=words)
    proto = onnx.ModelProto.FromString(data)
    inputs = [f"{name}_" if f"{name}_" in feeds else "" for name in _INPUTS[op_type].split()]
    attributes = {"eos_token_id": EOS, "pad_token_id": PAD, **attributes}
    proto.graph.node.append(onnx.helper.make_node(op_type, inputs, names, domain="com.microsoft", **attributes))
    return proto.SerializeToString(), feeds


def fed(**values):
    """Feeds of int32 and float32, in which a number is an array of one."""
    arrays = {name: np.atleast_1d(value) for name, value in values.items()}
    return {name: x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for name, x in arrays.items()}
