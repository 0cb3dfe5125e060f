"""Tensors on a device that are bound as both an input and an output."""

import numpy as np
import pytest

import splice
from splice import OrtValue, errors
from support.device import Boxed, FakeDevice
from support.models import graph, session

X, STEP = np.float32([1, 2]), np.float32([10, 20])
FEEDS = {"x": X, "step": STEP}


class Adder:
    """A provider of Add on a card, whose kernels note what they are offered, and then write in place."""

    def __init__(self, offers=True):
        self.card, self.offered, self.waits, self._offers = FakeDevice("card"), [], [], offers
        plain = self.card.device
        self.device = splice.Device("card", plain.upload, plain.download, wait=self.waits.append)

    def claim(self, free, ctx):
        return [splice.Claim([node]) for node in free if node.op_type == "Add"]

    def compile(self, partition, ctx):
        def kernel(inputs, pairs=()):
            values = dict(zip(partition.inputs, map(self.card.unbox, inputs), strict=True))
            for node in partition.nodes:
                values[node.outputs[0]] = values[node.inputs[0]] + values[node.inputs[1]]
            outputs = [Boxed(self.card, values[value]) for value in partition.outputs]
            for i, o in pairs:
                inputs[i].array[...], outputs[o] = outputs[o].array, inputs[i]
            return outputs

        def overwriting(pairs):
            self.offered += [(partition.inputs[i].name, partition.outputs[o].name) for i, o in pairs]
            return lambda inputs: kernel(inputs, pairs)

        if self._offers:
            kernel.overwriting = overwriting
        return kernel

    def bound(self, body="y = Add(x, step)", outputs="y"):
        """A session, its binding, and the value that is both x and y."""
        opened = session(graph(body, FEEDS, outputs), splice.ProviderSpec("adder", 1, lambda: self))
        binding, state = opened.io_binding(), self.value(X)
        binding.bind_ortvalue_input("x", state)
        binding.bind_ortvalue_output("y", state)
        binding.bind_cpu_input("step", STEP)
        return opened, binding, state

    def value(self, array):
        return OrtValue.ortvalue_from_numpy(array, self.device)


def test_a_buffer_that_its_kernel_writes_is_neither_copied_nor_waited_for():
    adder = Adder()
    opened, binding, state = adder.bound()
    for _ in range(3):
        binding.bind_ortvalue_input("step", adder.value(STEP))
        opened.run_with_iobinding(binding)
    assert (adder.offered, adder.waits, adder.card.uploads, adder.card.downloads) == ([("x", "y")], [], 4, 0)
    assert binding.get_outputs() == [state] and state.numpy().tolist() == [31, 62]


def test_a_buffer_is_written_without_a_kernel_that_offers_it():
    opened, binding, state = Adder(offers=False).bound()
    for _ in range(3):
        opened.run_with_iobinding(binding)
    assert state.numpy().tolist() == [31, 62]


@pytest.mark.parametrize("place", ["cpu", "card"])
@pytest.mark.parametrize("into_a_value", [False, True])
def test_the_other_feeds_and_outputs_may_lie_anywhere(place, into_a_value):
    adder = Adder()
    opened, binding, state = adder.bound("y = Add(x, step) z = Neg(y)", "y z")
    if into_a_value:
        binding.bind_ortvalue_output("z", adder.value(X) if place == "card" else OrtValue.ortvalue_from_numpy(X.copy()))
    else:
        binding.bind_output("z", place)
    for step in (STEP, adder.value(STEP), STEP):
        binding.bind_cpu_input("step", step)
        opened.run_with_iobinding(binding)
    z = binding.get_outputs()[1]
    assert set(adder.offered) == {("x", "y")}
    assert (state.numpy().tolist(), z.numpy().tolist(), z.device_name()) == ([31, 62], [-31, -62], place)


@pytest.mark.parametrize(("more", "other", "want"), [("z = Mul(x, y)", "z", [11, 44]), ("", "x", [1, 2])])
def test_an_input_that_is_needed_elsewhere_is_not_offered(more, other, want):
    adder = Adder()
    opened, binding, state = adder.bound(f"y = Add(x, step) {more}", f"y {other}")
    binding.bind_output(other, "card")
    opened.run_with_iobinding(binding)
    assert not adder.offered
    assert (state.numpy().tolist(), binding.get_outputs()[1].numpy().tolist()) == ([11, 22], want)


def test_a_tensor_that_is_fed_twice_is_not_offered():
    adder = Adder()
    opened, binding, state = adder.bound()
    opened.run_with_iobinding(binding)
    binding.bind_ortvalue_input("step", state)
    tensor = state._tensor
    opened.run_with_iobinding(binding)
    assert (tensor.array.tolist(), state.numpy().tolist()) == ([11, 22], [22, 44])


def test_a_run_follows_a_buffer_that_is_updated_or_bound_anew():
    adder = Adder()
    opened, binding, state = adder.bound()
    opened.run_with_iobinding(binding)
    state.update_inplace(X * 2)
    opened.run_with_iobinding(binding)
    assert state.numpy().tolist() == [12, 24]
    binding.bind_ortvalue_input("x", other := adder.value(X))
    opened.run_with_iobinding(binding)
    assert (other.numpy().tolist(), state.numpy().tolist()) == ([1, 2], [11, 22])


def test_a_result_of_another_shape_is_refused():
    opened, binding, state = Adder(offers=False).bound("y = Concat<axis = 0>(x, step)")
    with pytest.raises(errors.InvalidArgument, match="'y' was not written"):
        opened.run_with_iobinding(binding)
    assert state.numpy().tolist() == [1, 2]


def test_a_missing_feed_is_named():
    opened, binding, state = Adder().bound()
    binding.clear_binding_inputs()
    binding.bind_ortvalue_input("x", state)
    with pytest.raises(errors.InvalidArgument, match="lack 'step'"):
        opened.run_with_iobinding(binding)
