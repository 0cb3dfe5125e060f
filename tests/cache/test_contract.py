"""Any provider can have its kernels stored, and one that cannot is compiled as ever."""

from collections import Counter

import numpy as np
import pytest

import splice
from splice.errors import PluginError
from support.models import assert_close, graph, normal, placement, session
from support.stored import has_compiled

X, W = normal(3, 4), normal(3, 4, seed=1)
FEEDS = {"x": X}
MODEL = graph("a = Mul(x, w) b = Tanh(a) y = Neg(b)", FEEDS, dynamic=True, w=W)
WANT = [-np.tanh(X * W)]
calls = Counter()


class Scaling:
    """A kernel that must 'compile' for each rank that it meets."""

    def __init__(self, w, ranks, partition, changed):
        self.w, self.ranks, self._partition, self._changed = w, set(ranks), partition, changed

    def __call__(self, inputs):
        if inputs[0].ndim not in self.ranks:
            partition, ctx = self._partition()
            np.testing.assert_array_equal(ctx.constant(partition.inputs[1]), self.w)
            calls["late"] += 1
            self.ranks.add(inputs[0].ndim)
            self._changed()
        return [inputs[0] * self.w]


class Plain:
    operator = "Mul"

    def __init__(self, **options):
        self.options = options

    def claim(self, free, ctx):
        return [splice.Claim([node]) for node in free if node.op_type == self.operator]

    def compile(self, partition, ctx):
        calls["compile"] += 1
        return Scaling(ctx.bake(partition.inputs[1]), [], lambda: (partition, ctx), ctx.changed)


class Saving(Plain):
    driver = "1"

    def fingerprints(self):
        return [self.driver]

    def save(self, kernel):
        return {"code": b"\0\xff", "w": kernel.w, "ranks": sorted(kernel.ranks)}

    def load(self, saved, ctx):
        assert saved["code"] == b"\0\xff" and not saved["w"].flags.writeable
        calls["load"] += 1
        return Scaling(saved["w"], saved["ranks"], ctx.partition, ctx.changed)


def spec(kind, name="acme"):
    return splice.ProviderSpec(name, splice.API_VERSION, kind)


@pytest.fixture
def start(tmp_path):
    """Opens and runs a session, and gives what the provider was asked, and whether the compiler was loaded."""

    def run(*providers, runs=True, **settings):
        calls.clear()
        with session(MODEL, *providers, cache_dir=tmp_path, **settings) as opened:
            if runs:
                assert_close(opened.run(None, FEEDS), WANT)
            return " ".join(calls), has_compiled(opened)

    return run


def test_a_kernel_is_loaded_and_can_compile_more_which_is_stored_too(start):
    assert start(spec(Saving), runs=False) == ("compile", True)
    assert start(spec(Saving)) == ("load late", True)
    assert start(spec(Saving)) == ("load", False)


def test_another_fingerprint_or_option_means_another_compile(start, monkeypatch):
    start(spec(Saving))
    assert start((spec(Saving), {"lanes": 8})) == ("compile late", True)
    assert start((spec(Saving), {"lanes": 8})) == ("load", False)
    monkeypatch.setattr(Saving, "driver", "2")
    assert start(spec(Saving)) == ("compile late", True)


def test_another_release_of_the_providers_package(start, monkeypatch):
    start(spec(Saving))
    monkeypatch.setattr("splice.plugins.registry.Registry.version_of", lambda *_: "2.0")
    assert start(spec(Saving)) == ("compile late", True)


@pytest.mark.parametrize("provider", [spec(Plain), (spec(Saving), {"handle": object()})], ids=["no methods", "no key"])
def test_a_provider_that_cannot_save_is_compiled_each_time(start, provider):
    assert start(provider) == start(provider) == ("compile late", True)


def test_beside_one_that_cannot_save_the_graph_is_placed_anew_and_kernels_are_loaded(start, tmp_path):
    tables = {operator: splice.OpTable("other") for operator in ("Neg", "Mul")}
    tables["Neg"].op("Neg")(np.negative)
    tables["Mul"].op("Mul")(np.multiply)
    assert start(tables["Neg"].spec(), spec(Saving)) == ("compile late", True)
    assert start(tables["Neg"].spec(), spec(Saving)) == ("load", True)
    assert placement(session(MODEL, tables["Mul"].spec(), spec(Saving), cache_dir=tmp_path))[0] == ("other", ["Mul"])


def test_with_a_chosen_partitioner_kernels_are_loaded_too(start):
    class Abstaining:
        @splice.hookimpl
        def splice_partition(self, graph, claims):
            calls["partition"] += 1

    assert start(spec(Saving), partitioner=Abstaining()) == ("partition compile late", True)
    assert start(spec(Saving), partitioner=Abstaining()) == ("partition load", True)


@pytest.mark.parametrize(
    ("method", "fault", "warning"),
    [
        ("save", lambda *_: None, ""),
        ("save", lambda *_: 1 / 0, "could not save a kernel. ZeroDivisionError"),
        ("save", lambda *_: object(), "could not save a kernel. NotPlain: a object is not"),
        ("load", lambda *_: 1 / 0, "could not load a kernel, so it is compiled. ZeroDivisionError"),
    ],
)
def test_a_kernel_that_is_not_saved_or_not_loaded_is_compiled(start, monkeypatch, caplog, method, fault, warning):
    monkeypatch.setattr(Saving, method, fault)
    assert start(spec(Saving)) == start(spec(Saving)) == ("compile late", True)
    assert warning in caplog.text and bool(caplog.text) == bool(warning)


def test_fingerprints_must_be_a_list(start, monkeypatch):
    monkeypatch.setattr(Saving, "fingerprints", lambda self: "1")
    with pytest.raises(PluginError, match="fingerprints of provider 'acme' must return a list of strings"):
        start(spec(Saving))


def test_a_stored_kernel_finds_its_partition_after_another_provider_refused_to_compile_it(start):
    class Refusing(Saving):
        def compile(self, partition, ctx):
            raise splice.Unsupported("not today")

    start(spec(Refusing, "first"), spec(Saving), runs=False)
    assert start(spec(Refusing, "first"), spec(Saving)) == ("load late", True)


@pytest.mark.parametrize("fingerprint", [None, "1"])
def test_a_table_is_stored_if_it_has_a_fingerprint_and_its_constants_go_to_its_device(start, fingerprint):
    device = splice.Device("boxed", lambda array: [array], lambda box: box[0])
    table = splice.OpTable("mine", device=device, fingerprint=fingerprint)
    table.op("Mul")(lambda a, b: [a[0] * b[0]])
    start(table.spec())
    assert start(table.spec()) == ("", fingerprint is None)
