"""Devices and memory as onnxruntime describes them, and the calls that take such descriptions."""

import gc
import pickle
import weakref

import numpy as np
import onnx
import pytest
import torch

import splice
from splice.errors import InvalidArgument
from splice.ort.terms.devices import memory_of, place_of
from support.both import native, on_both
from support.device import FakeDevice
from support.models import model, normal, session

SIGNS = model("(float[n] x, float[1] unused) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")
X = normal(3)


def described(info):
    fields = "name device_id mem_type allocator_type device_mem_type device_vendor_id".split()  # noqa: SIM905
    return [getattr(getattr(info, name), "value", getattr(info, name)) for name in fields]


def host(ort):
    return ort.OrtDevice.make("cpu", 0)._get_c_device()


def vector(ort, *arrays):
    values = native(ort).OrtValueVector()
    values.reserve(len(arrays))
    for array in arrays:
        values.push_back(ort.OrtValue.ortvalue_from_numpy(array)._get_c_value())
    return values


def run_vectors(ort, opened, x, names, fetches):
    feeds = vector(ort, x, normal(1))
    opened.run_with_ortvaluevector(ort.RunOptions(), ["x", "unused"], feeds, names, fetches, [host(ort)] * len(names))


@on_both
def test_enums(ort):
    enums = ort.OrtDeviceMemoryType, ort.OrtMemoryInfoDeviceType, ort.OrtDeviceVendorId, ort.OrtSparseFormat
    return [{name: int(value) for name, value in each.__members__.items()} for each in enums]


@on_both
def test_devices(ort):
    kinds, raw = ["cpu", "gpu", "npu", "cuda", "cann", "dml", "webgpu"], native(ort).OrtDevice
    devices = [ort.OrtDevice.make(kind, 1, vendor) for kind in kinds for vendor in (-1, 0, 0x8086) if kind != "dml"]
    devices += [ort.OrtDevice.make("dml", 1), ort.OrtDevice(raw(1, 5, 0x10DE, 3))]
    devices += [ort.OrtDevice(raw(getattr(raw, kind)(), raw.default_memory(), 2)) for kind in [*kinds, "fpga"]]
    facts = [
        (each.device_type(), each.device_id(), each.device_vendor_id(), each.device_mem_type()) for each in devices
    ]
    return facts, [(each._get_c_device().vendor_id(), each._get_c_device().mem_type()) for each in devices]


@on_both
def test_memory_infos(ort):
    names = ["Cpu", "Cuda", "CudaPinned", "Hip", "HipPinned", "DML", "OpenVINO_GPU", "WebGPU_Buffer"]
    arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    infos = [ort.OrtMemoryInfo(name, arena, 1, ort.OrtMemType.CPU_INPUT) for name in names]
    for memory in ort.OrtDeviceMemoryType.__members__.values():
        infos.append(ort.OrtMemoryInfo.create_v2("Mine", ort.OrtMemoryInfoDeviceType.GPU, 7, 2, memory, 64, arena))
    return list(map(described, infos))


@on_both
@pytest.mark.parametrize("arena", [True, False])
def test_the_memory_of_inputs_and_outputs(ort, arena):
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = arena
    opened = ort.InferenceSession(SIGNS, options)
    infos = [*opened.get_input_memory_infos(), *opened.get_output_memory_infos()]
    return list(map(described, infos)), len(opened.get_input_epdevices())


def test_memory_infos_follow_the_placement():
    opened = session(SIGNS, FakeDevice("board:2").provider(Neg=np.negative), "numpy")
    inputs, outputs = opened.get_input_memory_infos(), opened.get_output_memory_infos()
    assert [(info.name, info.device_id) for info in (inputs[1], *outputs)] == [("Cpu", 0), ("board", 2), ("Cpu", 0)]
    assert described(memory_of("cuda:1", arena=True)) == ["Cuda", 1, 0, 1, 0, 0x10DE]


def test_a_description_leads_to_splices_device():
    make, gpu = splice.OrtDevice.make, splice.OrtDevice.gpu()
    cuda = [make("cuda", 1), make("gpu", 1, splice.OrtDeviceVendorId.NVIDIA), splice.OrtDevice(gpu, 0, 1)]
    assert {place_of(each) for each in cuda} | {place_of("gpu", 1, 0x10DE)} == {("cuda", 1)}
    assert place_of(pickle.loads(pickle.dumps(make("npu", 2, 0x8086)))) == ("npu", 2)
    with pytest.raises(InvalidArgument, match="no device 'dml'"):
        splice.OrtValue.ortvalue_from_numpy(X, make("dml", 0))
    with pytest.raises(InvalidArgument, match="no kind of device 'tpu'"):
        make("tpu", 0)


def test_memory_info_names_the_device_of_a_new_value():
    zeros = splice.OrtValue.ortvalue_from_shape_and_type
    with pytest.warns(UserWarning, match="ignored"):
        value = zeros([2], np.int8, "cuda", 7, memory_info=splice.OrtMemoryInfo("CudaPinned", device_id=1))
    assert (value.device_name(), value.numpy().tolist()) == ("cpu", [0, 0])
    with pytest.raises(InvalidArgument, match="no device 'nothing'"):
        zeros([2], np.int8, memory_info=splice.OrtMemoryInfo("nothing"))


@on_both
def test_the_native_binding_takes_a_device(ort):
    opened, z = ort.InferenceSession(SIGNS), np.zeros(3, np.float32)
    binding = native(ort).SessionIOBinding(opened._sess)
    binding.bind_input("x", host(ort), np.float32, X.shape, X.ctypes.data)
    binding.bind_ortvalue_input("unused", native(ort).OrtValue.ortvalue_from_numpy(normal(1), host(ort)))
    binding.bind_output("y", host(ort))
    binding.bind_output("z", host(ort), onnx.TensorProto.FLOAT, z.shape, z.ctypes.data)
    opened._sess.run_with_iobinding(binding, None)
    results = binding.get_outputs()
    return isinstance(results, native(ort).OrtValueVector), results[0].numpy().copy(), z


@on_both
def test_the_native_session_takes_the_feeds_first(ort):
    opened, feeds = ort.InferenceSession(SIGNS), dict(zip(["x", "unused"], vector(ort, X, X[:1]), strict=True))
    results = opened._sess.run_with_ort_values(feeds, ["z"], ort.RunOptions())
    return isinstance(results, native(ort).OrtValueVector), results.element_type_at(0), results[0].numpy().copy()


@on_both
def test_a_run_fills_an_empty_vector_and_writes_into_a_filled_one(ort):
    opened, fetches = ort.InferenceSession(SIGNS), vector(ort)
    run_vectors(ort, opened, X, ["z", "y"], fetches)
    shared = [value.numpy() for value in fetches]
    first = [each.copy() for each in shared]
    run_vectors(ort, opened, 2 * X, ["z", "y"], fetches)
    return first, [each.copy() for each in shared], len(fetches)


@on_both
def test_a_vector_shares_torchs_tensors(ort):
    opened, y, z, fetches = ort.InferenceSession(SIGNS), torch.zeros(3), torch.zeros(3), vector(ort)
    fetches.push_back(y.__dlpack__())
    fetches.push_back_batch([z], [z.data_ptr()], [np.float32], [z.shape], [host(ort)])
    run_vectors(ort, opened, X, ["y", "z"], fetches)
    exported = [*fetches.to_dlpacks(torch.from_dlpack), torch.from_dlpack(fetches.dlpack_at(0))]
    return y.tolist(), z.tolist(), [each.data_ptr() == z.data_ptr() for each in exported]


@on_both
@pytest.mark.parametrize(("names", "targets"), [([], []), (["y", "z"], [3]), (["y"], [2]), (["nothing"], [])])
def test_vectors_that_do_not_fit_are_refused(ort, names, targets):
    fetches = vector(ort, *(np.zeros(size, np.float32) for size in targets))
    with pytest.raises(native(ort).InvalidArgument):
        run_vectors(ort, ort.InferenceSession(SIGNS), X, names, fetches)
    return len(fetches)


def test_fetches_stay_on_their_devices():
    board, fetches = FakeDevice("npu:1"), splice.OrtValueVector()
    opened, devices = session(SIGNS, board.provider(Neg=np.negative)), [splice.OrtDevice.make("npu", 1), host(splice)]
    opened.run_with_ortvaluevector(None, ["x", "unused"], vector(splice, X, X[:1]), ["y", "z"], fetches, devices)
    assert ([each.device_name() for each in fetches], board.downloads) == (["npu", "cpu"], 0)
    np.testing.assert_equal([each.numpy() for each in fetches], [-X, np.abs(X)])


def test_a_vector_keeps_the_owner_of_an_address_alive():
    values, owner = splice.OrtValueVector(), X.copy()
    values.push_back_batch([owner], [owner.ctypes.data], [np.float32], [[3]], [host(splice)])
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is not None
    np.testing.assert_equal(values[0].numpy(), X)


@on_both
def test_an_array_with_gaps_is_handed_on_without(ort):
    value, opened = ort.OrtValue.ortvalue_from_numpy(normal(6)[::-2]), ort.InferenceSession(SIGNS)
    exported, binding = torch.from_dlpack(value).tolist(), opened.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, [3], value.data_ptr())
    binding.bind_cpu_input("unused", X[:1])
    binding.bind_output("y")
    opened.run_with_iobinding(binding)
    return exported, binding.copy_outputs_to_cpu()


@on_both
def test_bfloat16_goes_to_torch(ort):
    bits = np.uint16([0x3FC0, 0xC000])
    tensor = torch.from_dlpack(ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16))
    return str(tensor.dtype), tensor.tolist(), tensor.data_ptr() == bits.ctypes.data
