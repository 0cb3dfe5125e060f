"""Mutated model files and feeds. Each must run or get a typed error, and results must agree in type and shape."""

import contextlib
import threading
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from google.protobuf.descriptor import FieldDescriptor

import splice
from fuzz import contrib, graphs
from splice.errors import PluginError, ProviderError, SpliceError
from splice.operators.random import RANDOM
from splice.testing.case import GRAPHS, Case
from splice.testing.standard import standard_cases

NUMBERS = [0, 1, -1, 2, -2, 3, 5, 7, 64, 1000, 2**31 - 1, 2**31, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0, -1, 0.5, 1e-30, 1e9, 1e30, np.nan, np.inf]
PROVIDERS = ["numpy", ("fused", {"guard_pages": True}), "torch"]
KNOWN_FAULTS = sorted(Path(__file__).parents[1].glob("standard/cases/*.onnxtxt"))
warm_up = standard_cases


def pick(rng, options):
    return options[rng.integers(len(options))]


def original(rng):
    if (kind := rng.random()) < 0.15:
        return graphs.generate(int(rng.integers(1 << 30)))
    if kind < 0.25:
        node = pick(rng, contrib.NODES)
        return Case(node[0], GRAPHS, *contrib.written(*node))
    if kind < 0.4:
        path = pick(rng, KNOWN_FAULTS)
        stored = np.load(path.with_suffix(".npz"))
        feeds = {key.removeprefix("in:"): stored[key] for key in stored if key.startswith("in:")}
        return Case(path.stem, GRAPHS, onnx.parser.parse_model(path.read_text()).SerializeToString(), [feeds])
    while len((case := pick(rng, standard_cases())).model) > 3000:
        pass
    return case


def mutated_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, other, size = *rng.integers(len(data) + 1, size=2), rng.integers(1, 9)
        pieces = [b"", data[other : other + size], rng.bytes(1), bytes([rng.integers(20)]), b"\xff" * 9 + b"\x01"]
        data[at : at + pick(rng, [0, 1, 1, 1, 1, size, len(data)])] = pick(rng, pieces)
    return bytes(data)


def _fields(message):
    for field, value in message.ListFields():
        if field.name not in ("producer_name", "doc_string"):
            yield message, field
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for each in value if field.is_repeated else [value]:
                yield from _fields(each)


def mutate_field(rng, model):
    """Any field gets an odd value or a sibling's, or loses, doubles or swaps an item."""
    fields = list(_fields(model))
    telling = [each for each in fields if isinstance(each[0], onnx.AttributeProto | onnx.TensorProto | onnx.NodeProto)]
    message, field = pick(rng, telling if telling and rng.random() < 0.7 else fields)
    value = getattr(message, field.name)
    if field.type == FieldDescriptor.TYPE_MESSAGE and not field.is_repeated:
        return message.ClearField(field.name)
    if field.is_repeated and (field.type == FieldDescriptor.TYPE_MESSAGE or rng.random() < 0.4):
        item = value.pop(rng.integers(len(value)))
        for _ in range(rng.integers(3)):
            value.insert(rng.integers(len(value) + 1), item)
        return None
    at = rng.integers(len(value)) if field.is_repeated else None
    old = value[at] if field.is_repeated else value
    if field.name == "raw_data" and message.data_type == onnx.TensorProto.INT64 and len(old) % 8 == 0:
        new = _odd_values(rng, np.frombuffer(old, np.int64)).tobytes()
    elif isinstance(old, bytes):
        new = mutated_bytes(rng, old)
    elif field.name == "op_type":
        new = pick(rng, sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    elif isinstance(old, str):
        new = pick(rng, ["", *(name for node in model.graph.node for name in (*node.input, *node.output))])
    else:
        new = pick(rng, FLOATS if isinstance(old, float) else [*NUMBERS, old + 1, old - 1, int(rng.integers(28))])
    with contextlib.suppress(ValueError, TypeError):  # It does not fit the field.
        if field.is_repeated:
            value[at] = new
        else:
            setattr(message, field.name, new)


def _odd_values(rng, array):
    array = array.copy()
    if array.size and array.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            odd = np.array(pick(rng, FLOATS if array.dtype.kind == "f" else NUMBERS))
            array.flat[rng.integers(array.size)] = odd.astype(array.dtype)
    return array


def _reshaped(rng, model, name, array):
    """An input or a weight of another size or rank, which the model allows."""
    shape, axis = list(array.shape), rng.integers(array.ndim + 1)
    shape[axis : axis + pick(rng, [0, 1, 1, 1])] = pick(
        rng, [[], [0], [1], [2], [3], [sum(shape[axis : axis + 1]) + 1]]
    )
    for info in model.graph.input:
        if info.name == name:
            info.type.tensor_type.ClearField("shape")
    return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)


def mutant(seed):
    rng = np.random.default_rng([9, seed])
    case = original(rng)
    model, feeds = onnx.ModelProto.FromString(case.model), dict(case.feeds[0])
    if rng.random() < 0.2:
        return replace(case, model=mutated_bytes(rng, case.model), feeds=[feeds])
    for _ in range(pick(rng, [1, 1, 1, 2, 3])):
        arrays = [name for name, x in feeds.items() if isinstance(x, np.ndarray)]
        if (kind := rng.random()) < 0.15 and arrays:
            name = pick(rng, arrays)
            feeds[name] = _odd_values(rng, feeds[name])
        elif kind < 0.35 and arrays:
            name = pick(rng, arrays)
            feeds[name] = _reshaped(rng, model, name, feeds[name])
        elif kind < 0.5 and model.graph.initializer:
            tensor = pick(rng, model.graph.initializer)
            with contextlib.suppress(ValueError, TypeError, KeyError, OSError):  # An earlier mutation broke it.
                array = _reshaped(rng, model, tensor.name, onnx.numpy_helper.to_array(tensor))
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        else:
            mutate_field(rng, model)
    return replace(case, model=model.SerializeToString(), feeds=[feeds])


def outcome(case, provider):
    """The results, or None for a typed refusal. A Loop that now goes on and on is stopped."""
    options, stop = splice.SessionOptions(intra_op_num_threads=1, log_severity_level=4), splice.RunOptions()
    options.memory_limit = 64 << 20
    timer = threading.Timer(1, setattr, (stop, "terminate", True))
    try:
        session = splice.InferenceSession(case.model, options, [provider])
        str(session.explain()), session.get_modelmeta()
        timer.start()
        return session.run(None, case.feeds[0], stop)
    except (ProviderError, PluginError):
        raise
    except SpliceError:
        return None
    finally:
        timer.cancel()


def findings(seed, _folder):
    case, results = mutant(seed), []
    for provider in PROVIDERS:
        try:
            results.append(outcome(case, provider))
        except Exception as error:
            cause = error.__cause__ or error
            place = [each for each in traceback.extract_tb(cause.__traceback__) if "splice" in each.filename][-1]
            yield f"{case.name}: {Path(place.filename).name}:{place.lineno}: {type(error).__name__}: {error}"
            return
    want = results[0]
    if want is None or any(name.encode() in case.model for name in RANDOM):
        return
    for provider, got in zip(["fused", "torch"], results[1:], strict=True):
        if got is not None and (shapes := list(map(_form, got))) != list(map(_form, want)):
            yield f"{case.name}: {provider} gives {shapes}, and the reference {list(map(_form, want))}"


def _form(value):
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
