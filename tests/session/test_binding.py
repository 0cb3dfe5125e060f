import ml_dtypes
import numpy as np
import pytest
import torch

import splice
from splice import OrtValue, errors
from support.device import FakeDevice
from support.models import assert_close, graph, normal, oracle, placement, session

FEEDS = {"x": normal(2, 3)}
NEGATE = graph("y = Neg(x)", FEEDS)


def test_a_model_runs_across_fused_a_device_and_numpy_with_just_the_copies_that_explain_lists():
    card, feeds = FakeDevice("card"), {"x": normal(4, 4)}
    data = graph(
        "a = MatMul(x, w) b = Mul(a, v) c = Det(b) d = Add(a, c) y = Mul(d, v)", feeds, w=normal(4, 4), v=normal(4)
    )
    opened = session(data, card.provider(Mul=np.multiply), "fused")
    assert {name for name, _ in placement(opened)} == {"fused", "card", "numpy"}
    assert (card.uploads, card.downloads) == (1, 0)
    targets = [each["target"] for each in opened.explain().to_dict()["transfers"]]
    for _ in range(2):
        card.uploads = card.downloads = 0
        assert_close(opened.run(None, feeds), oracle(data, feeds))
        assert (card.uploads, card.downloads) == (targets.count("card"), targets.count("cpu")) == (2, 2)


def test_another_plan_shares_the_uploaded_weights():
    card = FakeDevice("card")
    opened = session(graph("a = Add(x, w) y = Add(a, w)", FEEDS, w=normal(3)), card.provider(Add=np.add))
    opened.run(["a"], FEEDS)
    assert card.uploads == 2


def test_a_bound_state_never_visits_the_host():
    card = FakeDevice("card")
    opened = session(
        graph("y = Add(x, w) unused = Add(y, y)", FEEDS, "y unused", w=normal(3)), card.provider(Add=np.add)
    )
    state, binding = OrtValue.ortvalue_from_numpy(FEEDS["x"], card.device), opened.io_binding()
    binding.bind_output("y", "card")
    for _ in range(5):
        binding.bind_ortvalue_input("x", state)
        opened.run_with_iobinding(binding)
        (state,) = binding.get_outputs()
    assert (card.uploads, card.downloads, state.device_name()) == (2, 0, "card")
    assert_close(binding.copy_outputs_to_cpu(), [FEEDS["x"] + 5 * normal(3)])


def test_a_feed_on_a_device_reaches_a_provider_on_the_host():
    fed = OrtValue.ortvalue_from_numpy(FEEDS["x"], FakeDevice("card").device)
    assert_close(session(NEGATE, "numpy").run(None, {"x": fed}), [-FEEDS["x"]])


def test_an_output_that_is_an_input_is_copied_on_the_device():
    card = FakeDevice("card")
    opened = session(graph("y = Neg(x)", FEEDS, "x y"), card.provider(Neg=np.negative))
    fed, binding = OrtValue.ortvalue_from_numpy(FEEDS["x"], card.device), opened.io_binding()
    binding.bind_ortvalue_input("x", fed)
    binding.bind_output("x", "card")
    opened.run_with_iobinding(binding)
    assert binding.get_outputs()[0]._tensor is not fed._tensor


def test_bound_memory_is_read_and_written_by_each_run():
    opened, x, y = session(NEGATE), FEEDS["x"].copy(), torch.zeros(2, 3)
    binding = opened.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, 1, y.shape, y.data_ptr())
    for _ in range(2):
        x += 1
        opened.run_with_iobinding(binding)
        assert_close([y.numpy()], [-x])


def test_a_bound_output_of_the_wrong_shape_is_left_alone():
    opened, target = session(NEGATE), OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
    binding = opened.io_binding()
    binding.bind_cpu_input("x", FEEDS["x"])
    binding.bind_ortvalue_output("y", target)
    with pytest.raises(errors.InvalidArgument, match=r"'y' was not written.*\[3, 2\].*\[2, 3\]"):
        opened.run_with_iobinding(binding)
    assert not target.numpy().any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s, b: b.bind_cpu_input("z", FEEDS["x"]), "no input 'z'"),
        (lambda s, b: b.bind_cpu_input("x", np.zeros((2, 3))), "must be float32"),
        (lambda s, b: b.bind_output("nope"), "no output"),
        (lambda s, b: b.bind_output("y", "tpu"), "no device 'tpu'"),
        (lambda s, b: b.bind_input("x", "cpu", 0, np.float32, [2, 3], 0), "buffer_ptr"),
        (lambda s, b: b.bind_ortvalue_input("x", FEEDS["x"]), "OrtValue is needed"),
        (lambda s, b: b.get_outputs(), "no outputs yet"),
        (lambda s, b: s.run_with_iobinding(b), "No output is bound"),
        (lambda s, b: session(NEGATE).run_with_iobinding(b), "this session's"),
    ],
)
def test_mistakes_are_named(mistake, message):
    opened = session(NEGATE, "numpy")
    with pytest.raises(errors.InvalidArgument, match=message):
        mistake(opened, opened.io_binding())


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class PrefersArray(OnlyDLPack):
    def __init__(self, array):
        super().__init__(array.astype(object))
        self.__array__ = array.__array__


@pytest.mark.parametrize(
    "convert",
    [
        PrefersArray,
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x.T).T,
        lambda x: OnlyDLPack(x[::-1].copy()[::-1]),
        OrtValue.ortvalue_from_numpy,
    ],
)
def test_other_libraries_tensors_are_feeds(convert):
    assert_close(session(NEGATE, "numpy").run(None, {"x": convert(FEEDS["x"])}), [-FEEDS["x"]])


def test_a_bfloat16_torch_tensor_is_a_feed():
    data = graph("y = Neg(x)", {"x": np.zeros(2, ml_dtypes.bfloat16)})
    assert session(data, "numpy").run(None, {"x": torch.tensor([1.5, -2], dtype=torch.bfloat16)})[0].tolist() == [
        -1.5,
        2,
    ]


def test_a_value_describes_itself_and_shares_its_memory():
    value = splice.OrtValue.from_dlpack(tensor := torch.zeros(2, 3, dtype=torch.int32))
    value.update_inplace(np.ones((2, 3), np.int32))
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(int32)", 6)
    assert (value.device_name(), value.tensor_size_in_bytes(), value.data_ptr()) == ("cpu", 24, tensor.data_ptr())
    assert tensor.sum() == torch.from_dlpack(value).sum() == 6
