"""Tiny decoders in folders like those of onnxruntime-genai's builder and of Optimum, and what they should say."""

import json

import numpy as np
import onnxruntime

from support.models import ints, model, normal

VOCABULARY, HEADS, HEAD_SIZE, CONTEXT, WINDOW, ROPE_SWITCH = 272, 2, 16, 512, 6, 12
WIDTH = HEADS * HEAD_SIZE
_WEIGHTS = {
    "embedding": normal(VOCABULARY, WIDTH),
    "head": normal(WIDTH, VOCABULARY),
    "one": np.int64(1),
    "second": ints(1),
    **{f"w{name}": normal(WIDTH, WIDTH, seed=seed) / 4 for seed, name in enumerate("qkv")},
}
_PROJECTIONS = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
_PASTS = '"past_key_values.0.key", "past_key_values.0.value"'
_PRESENTS = '"present.0.key", "present.0.value"'


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(VOCABULARY, size=length).tolist()


def write_json(path, values):
    path.write_text(json.dumps(values, indent=2), encoding="utf-8")


def greedy(generator, tokens, count):
    return list(generator.stream(tokens, max_new_tokens=count, temperature=0))


def _declared(kind, names):
    return "".join(f", {kind} {name}" for name in names.split(", "))


def _tables(name, base):
    angles = np.arange(CONTEXT)[:, None] * base ** -np.linspace(0, 1, HEAD_SIZE // 2)
    return {f"cos{name}": np.cos(angles, dtype=np.float32), f"sin{name}": np.sin(angles, dtype=np.float32)}


def genai_folder(path, kind="plain", **search):
    """`kind` is plain, sliding (a cache that drops old keys), longrope, recurrent (with a running sum), or
    gated (which multiplies the tokens by the end of the mask, as hybrids do).
    """
    length = "past_sliding_length" if kind == "sliding" else "past_sequence_length"
    inputs = _declared(f"float[batch_size, {HEADS}, {length}, kv_cache_dim]", _PASTS)
    outputs = _declared(f"float[batch_size, {HEADS}, ?, kv_cache_dim]", _PRESENTS)
    attributes = f"num_heads = {HEADS}, kv_num_heads = {HEADS}, do_rotary = 1"
    weights, tables, end = _WEIGHTS | _tables("", 1e4), "cos, sin", "logits = MatMul(y, head)"
    decoder = {"filename": "model.onnx", "head_size": HEAD_SIZE, "num_key_value_heads": HEADS}
    choice = ""
    if kind == "sliding":
        attributes += f", local_window_size = {WINDOW}, sliding_window_cache = 1"
        decoder["sliding_window"] = {"window_size": WINDOW, "layers": [0]}
    if kind == "longrope":
        switch, tables = f"/model/constants/INT64/{ROPE_SWITCH}", "cosines, sines"
        weights |= _tables("_long", 3.0) | {switch: np.int64(ROPE_SWITCH)}
        choice = f"""["/model/rope_caches_subgraph/Greater"] long = Greater(total, "{switch}")
            cosines = Where(long, cos_long, cos) sines = Where(long, sin_long, sin)"""
    if kind == "gated":
        weights |= {"far": ints(CONTEXT), "third": ints(2)}
        end = """length = Shape<start = 1>(input_ids) back = Neg(length) own = Slice(attention_mask, back, far, second)
            column = Unsqueeze(own, third) gate = Cast<to = 1>(column) z = Mul(y, gate) logits = MatMul(z, head)"""
    if kind == "recurrent":
        inputs += f', float[batch_size, 1, {WIDTH}] "past.1.recurrent"'
        outputs += f', float[batch_size, 1, {WIDTH}] "present.1.recurrent"'
        end = """sums = CumSum(x, one) running = Add(sums, "past.1.recurrent") wave = Sin(running) z = Add(y, wave)
            added = ReduceSum(x, second) "present.1.recurrent" = Add(added, "past.1.recurrent")
            logits = MatMul(z, head)"""
    text = f"""(int64[batch_size, sequence_length] input_ids, int64[batch_size, total] attention_mask {inputs})
        => (float[batch_size, sequence_length, {VOCABULARY}] logits {outputs}) {{
        x = Gather(embedding, input_ids) {_PROJECTIONS}
        count = ReduceSum<keepdims = 0>(attention_mask, second) last = Sub(count, one) last32 = Cast<to = 6>(last)
        shape = Shape(attention_mask) total = Gather(shape, one) total32 = Cast<to = 6>(total) {choice}
        y, {_PRESENTS} = com.microsoft.GroupQueryAttention<{attributes}>(q, k, v, {_PASTS}, last32, total32, {tables})
        {end} }}"""
    path.mkdir(parents=True, exist_ok=True)
    (path / "model.onnx").write_bytes(model(text, **weights))
    described = {"type": "phi3" if kind == "longrope" else "llama", "context_length": CONTEXT}
    search = {"past_present_share_buffer": True, "do_sample": False, "top_k": 1} | search
    write_json(path / "genai_config.json", {"model": described | {"decoder": decoder}, "search": search})
    return path


def optimum_folder(path, kind="plain", file="model.onnx", masked=False, **config):
    """`kind` is plain, unpositioned, counting, float16, uncached, single (one token a run) or merged.

    A counting model takes position_ids, and goes by the mask's width all the same. A merged model ignores its past
    unless it is told to use it, and then masks nothing. Only a `masked` model heeds the mask's values. It also looks
    its columns up in a table as long as the context, as GPT-2 does.
    """
    element, number = ("float16", 10) if kind == "float16" else ("float", 1)
    inputs = "" if kind == "unpositioned" else ", int64[batch_size, sequence_length] position_ids"
    outputs, keys = "", "keys = Identity(k4) values = Identity(v4)"
    if kind != "uncached":
        inputs += _declared(f"{element}[batch_size, {HEADS}, past_sequence_length, {HEAD_SIZE}]", _PASTS)
        outputs = _declared(f"{element}[batch_size, {HEADS}, total, {HEAD_SIZE}]", _PRESENTS)
        keys = " ".join(
            f"""new_{name} = Cast<to = {number}>({name[0]}4)
            "present.0.{name}" = Concat<axis = 2>("past_key_values.0.{name}", new_{name})
            {name}s = Cast<to = 1>("present.0.{name}")"""
            for name in ("key", "value")
        )
    mask = "masked = Where(visible, scores, hidden)"
    if kind == "merged":
        inputs += ", bool[1] use_cache_branch"
        mask = """seen = Or(visible, use_cache_branch) new = GreaterOrEqual(places, start)
            usable = Or(new, use_cache_branch) both = And(seen, usable) masked = Where(both, scores, hidden)"""
    if masked:
        mask = """listed = Gather(columns, places) kept = Gather<axis = 1>(attention_mask, listed)
            heeded = Cast<to = 9>(kept) both = And(visible, heeded) masked = Where(both, scores, hidden)"""
    heads = " ".join(f"{x}3 = Reshape({x}, split) {x}4 = Transpose<perm = [0, 2, 1, 3]>({x}3)" for x in "qkv")
    length = 1 if kind == "single" else "sequence_length"
    text = f"""(int64[batch_size, {length}] input_ids, int64[batch_size, total] attention_mask {inputs})
        => (float[batch_size, {length}, {VOCABULARY}] logits {outputs}) {{
        mask_shape = Shape(attention_mask) total = Gather(mask_shape, one)
        ids_shape = Shape(input_ids) count = Gather(ids_shape, one) start = Sub(total, count)
        places = Range(zero, total, one) own = Range(start, total, one)
        column = Unsqueeze(own, second) visible = LessOrEqual(places, column)
        words = Gather(embedding, input_ids)
        where = Gather(positions, {"own" if kind in ("unpositioned", "counting") else "position_ids"})
        x = Add(words, where) {_PROJECTIONS} {heads} {keys}
        turned = Transpose<perm = [0, 1, 3, 2]>(keys) products = MatMul(q4, turned) scores = Mul(products, scale)
        {mask} shares = Softmax(masked) mixed = MatMul(shares, values)
        rows = Transpose<perm = [0, 2, 1, 3]>(mixed) y = Reshape(rows, joined) logits = MatMul(y, head) }}"""
    weights = {"positions": normal(CONTEXT, WIDTH), "split": ints(0, 0, HEADS, HEAD_SIZE), "joined": ints(0, 0, WIDTH)}
    weights |= {"zero": np.int64(0), "hidden": np.float32(-1e9), "scale": np.float32(0.25)}
    if masked:
        weights["columns"] = np.arange(CONTEXT)
    (path / file).parent.mkdir(parents=True, exist_ok=True)
    (path / file).write_bytes(model(text, **_WEIGHTS, **weights))
    write_json(path / "config.json", {"architectures": ["GPT2LMHeadModel"], "n_positions": CONTEXT} | config)
    return path


class Oracle:
    """onnxruntime, given the whole sequence and no past for each token."""

    def __init__(self, file):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self._session = onnxruntime.InferenceSession(file, options)

    def logits(self, tokens):
        feeds = feeds_for(self._session, tokens, 0) | empty_pasts(self._session, window=CONTEXT)
        return self._session.run(["logits"], feeds)[0][0, -1]

    def greedy(self, tokens, count):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(int(self.logits(tokens).argmax()))
        return tokens[len(tokens) - count :]


def feeds_for(session, tokens, start):
    end = start + len(tokens)
    feeds = {
        "input_ids": np.int64([tokens]),
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.int64([range(start, end)]),
        "use_cache_branch": np.array([start > 0]),
    }
    return {port.name: feeds[port.name] for port in session.get_inputs() if port.name in feeds}


def empty_pasts(session, window=WINDOW):
    sizes = {"batch_size": 1, "past_sequence_length": 0, "past_sliding_length": window, "kv_cache_dim": HEAD_SIZE}
    return {
        port.name: np.zeros([sizes.get(size, size) for size in port.shape], "f2" if "16" in port.type else "f4")
        for port in session.get_inputs()
        if port.name.startswith("past")
    }


_TEMPLATE_PARTS = [("SpecialToken", "<s>"), ("Sequence", "A"), ("Sequence", "B")]


def write_tokenizer(path, **config):
    """A token for each byte, and then <s>, </s> and filler. Every plain text starts with <s>."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = map(chr, [*visible, *range(256, 512 - len(visible))])  # A byte-level tokenizer's letter for each byte.
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    start, first, second = ({kind: {"id": name, "type_id": 0}} for kind, name in _TEMPLATE_PARTS)
    processor = {"type": "TemplateProcessing", "single": [start, first], "pair": [start, first, second]}
    processor["special_tokens"] = {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}
    specials = ["<s>", "</s>", *(f"<{i}>" for i in range(258, VOCABULARY))]
    write_pieces(path, alphabet, specials, pre_tokenizer=by_bytes, decoder=by_bytes, post_processor=processor)
    write_json(path / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"} | config)
    return read_tokenizer(path)


def write_pieces(path, pieces, specials, **steps):
    """A tokenizer.json without merges. It is written as text, since the library's releases build one differently."""
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    ids = [vocabulary.get(text, len(vocabulary) + i) for i, text in enumerate(specials)]
    added = [{"id": i, "content": text, **flags} for i, text in zip(ids, specials, strict=True)]
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    write_json(path / "tokenizer.json", {"version": "1.0", "added_tokens": added, "model": model, **steps})


def read_tokenizer(path):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
