"""LoRA adapters: their files, which onnxruntime reads and writes too, and the runs that take them."""

import itertools
import pickle
import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import splice
from splice.errors import InvalidArgument, NoSuchFile
from support.both import native, on_both
from support.models import PROVIDERS, alone, assert_close, model, normal, oracle

LORA = model(
    """(float[n, 4] x, float[4, r] a, float[r, 4] b) => (float[n, 4] y)
    { base = MatMul(x, w) low = MatMul(x, a) change = MatMul(low, b) y = Add(base, change) }""",
    w=normal(4, 4),
    a=np.zeros((4, 0), np.float32),
    b=np.zeros((0, 4), np.float32),
)
SCALED = model(
    "(float[2] x, float[1] w, float[1] b) => (float[2] y) { s = Mul(x, w) y = Add(s, b) }",
    w=np.float32([2]),
    b=np.float32([0]),
)
X = np.float32([1, 2])
RANK_2 = {"a": normal(4, 2), "b": normal(2, 4)}


def written(ort, path, **arrays):
    adapter = ort.AdapterFormat()
    adapter.set_adapter_version(3)
    adapter.set_model_version(-7)
    values = {n: a if isinstance(a, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(a) for n, a in arrays.items()}
    adapter.set_parameters(values)
    adapter.export_adapter(str(path))
    return str(path)


def active(ort, folder, *parameters):
    """Run options with an adapter for each dict, and those adapters, which onnxruntime does not keep alive."""
    options, adapters = ort.RunOptions(), [ort.LoraAdapter() for _ in parameters]
    for i, (adapter, arrays) in enumerate(zip(adapters, parameters, strict=True)):
        adapter.Load(written(ort, folder / f"{ort.__name__}{i}.onnx_adapter", **arrays))
        options.add_active_adapter(adapter)
    return options, adapters


@pytest.mark.parametrize(("writer", "reader"), [(onnxruntime, splice), (splice, onnxruntime), (splice, splice)])
def test_each_reads_what_each_writes(tmp_path, writer, reader):
    types = ["float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
    arrays = {f"{name} \u00e9": np.abs(9 * normal(3, i + 1)).astype(name).T for i, name in enumerate(types)}
    bits = np.uint16([0x3FC0, 0xC000, 1])
    half = writer.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    adapter = reader.AdapterFormat.read_adapter(written(writer, tmp_path / "a.onnx_adapter", half=half, **arrays))
    values = adapter.get_parameters()
    assert (adapter.get_format_version(), adapter.get_adapter_version(), adapter.get_model_version()) == (1, 3, -7)
    assert reader is onnxruntime or all(value.numpy().flags.aligned for value in values.values())
    assert (values["half"].data_type(), values.pop("half").shape()) == ("tensor(bfloat16)", [3])
    assert values.keys() == arrays.keys()
    assert_close([values[name].numpy() for name in arrays], arrays.values(), 0)


@on_both
def test_an_empty_adapter(ort, tmp_path):
    ort.AdapterFormat().export_adapter(path := str(tmp_path / "empty.onnx_adapter"))
    adapter = onnxruntime.AdapterFormat.read_adapter(path)
    options, unloaded = ort.RunOptions(), ort.LoraAdapter()
    options.add_active_adapter(unloaded)
    results = ort.InferenceSession(SCALED).run(None, {"x": X}, options)
    return adapter.get_parameters(), adapter.get_adapter_version(), adapter.get_model_version(), results


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_adapter_changes_only_the_runs_that_are_given_it(tmp_path, provider):
    opened, feeds = alone(LORA, provider), {"x": normal(3, 4)}
    for arrays in ({}, RANK_2, {"a": normal(4, 3), "b": normal(3, 4)}, {}):
        options = pickle.loads(pickle.dumps(active(splice, tmp_path, arrays)[0]))
        assert_close(opened.run(None, feeds, options), oracle(LORA, feeds | arrays))


@on_both
def test_the_first_adapter_wins_over_later_ones_and_over_a_feed(ort, tmp_path):
    options, _adapters = active(ort, tmp_path, {"w": np.float32([3])}, {"w": np.float32([5]), "b": np.float32([10])})
    feeds = {"x": X, "w": np.float32([7])}
    return ort.InferenceSession(SCALED).run(None, feeds, options), feeds


def test_every_kind_of_run_takes_the_adapter(tmp_path):
    opened, answers, fetches = alone(SCALED, "numpy"), queue.SimpleQueue(), splice.OrtValueVector()
    options, x = active(splice, tmp_path, {"w": np.float32([3])})[0], splice.OrtValue.ortvalue_from_numpy(X)
    opened.run_async(None, {"x": X}, lambda results, *_: answers.put(results), None, options)
    opened.run_with_ortvaluevector(options, ["x"], [x], ["y"], fetches, [splice.OrtDevice.make("cpu", 0)])
    binding = opened.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    opened.run_with_iobinding(binding, options)
    values = [*opened.run_with_ort_values(None, {"x": x}, options), *fetches, *binding.get_outputs()]
    assert_close([*answers.get(timeout=60), *(value.numpy() for value in values)], [3 * X] * 4, 0)
    opened.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [2 * X], 0)


@on_both
@pytest.mark.parametrize("arrays", [{"other": X}, {"w": X}, {"w": np.float64([3])}])
def test_an_adapter_for_another_model_is_refused(ort, tmp_path, arrays):
    options, _adapters = active(ort, tmp_path, arrays)
    with pytest.raises(native(ort).InvalidArgument) as caught:
        ort.InferenceSession(SCALED).run(None, {"x": X}, options)
    return "other" in str(caught.value)


def test_a_damaged_file_gets_a_typed_error(tmp_path):
    path = tmp_path / "a.onnx_adapter"
    written(onnxruntime, path, **{"name": X, "second": np.int8([[1, 2]])})
    whole, refused = path.read_bytes(), 0
    for size in range(whole.rindex(b"name") + 4):
        path.write_bytes(whole[:size])
        with pytest.raises(InvalidArgument, match=r"a\.onnx_adapter"):
            splice.LoraAdapter().Load(path)
    for position, byte in itertools.product(range(len(whole)), (0, 0x7F, 0xFF)):
        path.write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
        try:
            splice.AdapterFormat.read_adapter(path)  # The format has no checksum, so other values may pass.
        except InvalidArgument:
            refused += 1
    assert refused > len(whole) // 2
    with pytest.raises(NoSuchFile, match="does not exist") as caught:
        splice.LoraAdapter().Load(tmp_path / "missing")
    assert isinstance(caught.value, RuntimeError)
    with pytest.raises(InvalidArgument, match="cannot be read"):
        splice.LoraAdapter().Load(tmp_path)


@pytest.mark.parametrize(("array", "message"), [(np.array(["a"]), "cannot hold"), (np.array(1.0), "scalar")])
def test_an_export_that_fails_leaves_the_old_file(tmp_path, array, message):
    path = tmp_path / "a.onnx_adapter"
    written(splice, path, w=X)
    before = path.read_bytes()
    with pytest.raises(InvalidArgument, match=message):
        written(splice, path, w=X, bad=array)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
