"""No change to a model, an option, a provider or the machine goes unnoticed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import splice
from splice.cache import keys
from splice.errors import InvalidModel, NoSuchFile
from splice.runtime import mapped
from splice.system.defaults import defaults
from splice_fused.native import cpu
from support.models import Level, assert_close, graph, model, normal, session
from support.stored import has_compiled

X, W = normal(3, 200), normal(200, 100)
FEEDS = {"x": X}


def product(w):
    return graph("y = MatMul(x, w)", FEEDS, dynamic=True, w=w)


def start(path, *providers, **settings):
    """A session's result, and whether it had to compile."""
    with session(path, *providers, **settings) as opened:
        return opened.run(None, FEEDS), has_compiled(opened)


def rewrite(path, data):
    """Change a file in place, and keep its size and its times."""
    before = path.stat()
    assert len(data) == before.st_size
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(params=["read", "mapped"])
def any_size(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(mapped, "MIN_FILE_BYTES", 1000)
    return request.param


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLICE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "m.onnx").write_bytes(product(W))
    return tmp_path / "m.onnx"


@pytest.fixture
def warm(path):
    assert [start(path)[1] for _ in range(2)] == [True, False]
    return path


def with_external_data(folder, w):
    folder.mkdir()
    onnx.save(onnx.load_from_string(product(w)), folder / "m.onnx", save_as_external_data=True, location="w.bin")
    return folder / "m.onnx"


@pytest.mark.parametrize("other", [-W, W[::-1], W.T.reshape(W.shape)], ids=["signs", "rows", "order"])
def test_a_model_that_is_rewritten_in_place_with_the_same_size_and_time(any_size, warm, other):
    rewrite(warm, product(other))
    assert_close(start(warm)[0], [X @ other])


def test_external_data_that_is_rewritten_so(any_size, path):
    path = with_external_data(path.parent / "a", W)
    assert [start(path)[1] for _ in range(2)] == [True, False]
    rewrite(path.parent / "w.bin", (-W).tobytes())
    assert_close(start(path)[0], [X @ -W])
    (path.parent / "w.bin").unlink()
    with pytest.raises(NoSuchFile, match=r"w\.bin does not exist"):
        start(path)


def test_models_that_differ_only_in_their_external_data_keep_an_entry_each(path):
    paths = [with_external_data(path.parent / name, w) for name, w in [("a", W), ("b", -W)]]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    for compiles in (True, False):
        for each, w in zip(paths, (W, -W), strict=True):
            result, compiled = start(each)
            assert compiled == compiles
            assert_close(result, [X @ w])


def test_a_copy_at_another_path_is_served(warm):
    assert not start(shutil.copy(warm, warm.with_name("copy.onnx")))[1]


@pytest.mark.parametrize("change", ["removed", "replaced"])
def test_a_later_compile_is_of_the_model_that_was_opened(any_size, warm, change):
    opened = session(warm)
    warm.unlink()
    if change == "replaced":
        warm.write_bytes(product(-W))
    opened.resize({"x": [3, 200]})
    assert_close(opened.run(None, FEEDS), [X @ W])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows maps no models")
def test_a_later_compile_refuses_a_mapped_model_that_was_rewritten(warm, monkeypatch):
    monkeypatch.setattr(mapped, "MIN_FILE_BYTES", 1000)
    opened = session(warm)
    rewrite(warm, product(-W))
    assert_close(opened.run(None, FEEDS), [X @ W])
    with pytest.raises(InvalidModel, match="was written over"):
        opened.resize({"x": [3, 200]})


def test_a_later_compile_takes_a_mapped_model_that_was_copied_over_itself(warm, monkeypatch):
    monkeypatch.setattr(mapped, "MIN_FILE_BYTES", 1000)
    opened = session(warm)
    warm.write_bytes(warm.read_bytes())
    os.utime(warm, (1, 1))
    opened.resize({"x": [3, 200]})
    assert_close(opened.run(None, FEEDS), [X @ W])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows maps no models")
@pytest.mark.parametrize("provider", ["fused", "numpy"])
def test_a_mapped_model_that_is_cut_off_while_its_plan_is_written(path, provider):
    script = """if True:
        import os, sys, numpy, xxhash, splice, splice.runtime.mapped as mapped
        mapped.MIN_FILE_BYTES, hasher = 1000, xxhash.xxh3_128
        opened = splice.InferenceSession(sys.argv[1], providers=[sys.argv[2]])
        opened.run(None, {"x": numpy.ones((3, 200), "f")})

        class Cutting:
            def __init__(self):
                self.hashed = hasher()
                self.hexdigest = self.hashed.hexdigest

            def update(self, piece):
                if len(piece) > 10_000:
                    os.truncate(sys.argv[1], 0)
                self.hashed.update(piece)

        xxhash.xxh3_128 = Cutting
        opened.close()
    """
    subprocess.run([sys.executable, "-c", script, path, provider], check=True)
    assert path.stat().st_size == 0
    assert not list(path.parent.glob("cache/plans/*.plan"))


def test_what_is_compiled_of_a_rewritten_model_is_not_stored_for_the_old_one(path, monkeypatch):
    monkeypatch.setattr(mapped, "MIN_FILE_BYTES", 1000)
    with session(path) as opened:
        rewrite(path, product(-W))
        opened.set_providers(["numpy"])
    rewrite(path, product(W))
    assert_close(start(path, "numpy")[0], [X @ W])


@pytest.mark.parametrize(
    ("providers", "settings"),
    [
        ([], {"graph_optimization_level": Level.ORT_ENABLE_BASIC}),
        ([], {"intra_op_num_threads": 7}),
        ([], {"memory_limit": 1 << 30}),
        ([], {"allow_fallback": False}),
        (["numpy"], {}),
        (["numpy", "fused"], {}),
        ([("fused", {"target": "neon" if "neon" in cpu.identity()[1] else "sse2"})], {}),
    ],
)
def test_other_options_and_providers_have_a_plan_of_their_own(warm, providers, settings):
    assert [start(warm, *providers, **settings)[1] for _ in range(2)] == [True, False]
    assert not start(warm)[1]


def test_weights_and_sizes_that_the_options_give(tmp_path):
    data = model("(float[n, 200] x) => (y) { y = MatMul(x, w) }", w=W)
    for w, rows in [(W, None), (-W, None), (2 * W, None), (W, 3), (W, 4)]:
        options = splice.SessionOptions(cache_dir=tmp_path)
        options.add_initializer("w", w)
        if rows:
            options.add_free_dimension_override_by_name("n", rows)
        with splice.InferenceSession(data, options) as opened:
            assert opened.get_inputs()[0].shape == [rows or "n", 200]
            assert_close(opened.run(None, {"x": normal(rows or 1, 200)}), [normal(rows or 1, 200) @ w])


def test_external_data_in_memory(path):
    data = with_external_data(path.parent / "a", W).read_bytes()
    for w in (W, -W):
        options = splice.SessionOptions(cache_dir=path.parent / "cache")
        options.add_external_initializers_from_files_in_memory(["w.bin"], [w.tobytes()], [w.nbytes])
        with splice.InferenceSession(data, options) as opened:
            assert_close(opened.run(None, FEEDS), [X @ w])


def test_the_seed(path, monkeypatch):
    path.write_bytes(graph("y = RandomUniformLike(x)", FEEDS))
    results = []
    for seed in (1, 1, 2, None, None):
        monkeypatch.setattr(defaults, "seed", seed)
        results.append(start(path)[0][0].tobytes())
    assert results[0] == results[1] and len(set(results)) == 4


@pytest.mark.parametrize("change", ["model", "features"])
def test_another_cpu(warm, monkeypatch, change):
    name, features = cpu.identity()
    monkeypatch.setattr(cpu, "identity", lambda: ("other", features) if change == "model" else (name, features | {"x"}))
    assert start(warm)[1]


@pytest.mark.parametrize("library", ["numpy", "onnx", "onnx_ir", "onnx_shape_inference"])
def test_another_release_of_a_library(warm, monkeypatch, library):
    release_of = keys.release_of
    assert any(name.startswith(f"{library}-") for name in release_of(library))
    monkeypatch.setattr(keys, "release_of", lambda name: ["newer"] if name == library else release_of(name))
    assert start(warm)[1]


def test_another_release_of_llvm(warm, monkeypatch):
    monkeypatch.setattr("llvmlite.__version__", "99")
    assert start(warm)[1]


def test_a_change_to_splices_own_source(path):
    site = path.parent / "site"
    for package in ("splice", "splice_partitioner", "splice_fused", "splice_numpy"):
        shutil.copytree(Path(__import__(package).__file__).parent, site / package)
    shutil.copy(splice.plugins.config.built_in().path, site / "splice")
    script = "import sys, splice; splice.InferenceSession(sys.argv[1]); print('onnx' in sys.modules)"

    def compiles():
        settings = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, "-c", script, path], env=settings).split() == [b"True"]

    assert [compiles(), compiles()] == [True, False]
    for file in ("splice/prepare/fold.py", "splice_partitioner/islands.py", "splice_fused/lower/linear.py"):
        with (site / file).open("a") as source:
            source.write("# Changed.\n")
        assert compiles()


PROVIDER = """
import numpy as np, splice
class Scaler:
    def claim(self, free, ctx): return [splice.Claim([node]) for node in free]
    def compile(self, partition, ctx): return self.load(factor(), ctx)
    def fingerprints(self): return ["1"]
    def save(self, kernel): return kernel.args[0]
    def load(self, saved, ctx): return __import__("functools").partial(lambda f, inputs: [inputs[0] * f], saved)
def answer():
    opened = splice.InferenceSession("neg.onnx", providers=[splice.ProviderSpec("scaler", 1, Scaler)])
    print(int(opened.run(None, {"x": np.float32([1])})[0][0]))
    opened.close()
"""


@pytest.fixture
def python(path):
    """Runs a script beside a package `acme`, whose provider multiplies by a factor from its other subpackage."""
    folder = path.parent
    (folder / "neg.onnx").write_bytes(model("(float[1] x) => (float[1] y) { y = Neg(x) }"))
    (folder / "acme/backend").mkdir(parents=True)
    (folder / "acme/__init__.py").touch()
    (folder / "acme/backend/__init__.py").write_text("from acme.packing import factor\n" + PROVIDER)
    (folder / "acme/packing.py").write_text("def factor(): return 2")
    return lambda script: subprocess.check_output([sys.executable, "-B", "-c", script], cwd=folder, text=True).split()


ANSWER = "import acme.backend; acme.backend.answer()"
EDIT = "open('acme/packing.py', 'w').write('def factor(): return 30')"


def test_a_change_anywhere_in_a_providers_package(python):
    assert python(ANSWER) == ["2"]
    python(EDIT)
    assert python(ANSWER) == ["30"]


def test_a_providers_package_that_changes_after_its_import(python):
    assert python(f"import acme.backend, time; time.sleep(0.05); {EDIT}; {ANSWER}") == ["2"]
    assert python(ANSWER) == ["30"]


def test_a_provider_that_is_edited_and_reloaded(python):
    reload = "from importlib import reload; reload(acme.packing); reload(acme.backend)"
    assert python(f"{ANSWER}; {EDIT}; {reload}; {ANSWER}") == ["2", "30"]


def test_a_provider_without_a_file(python):
    assert [python(f"{PROVIDER}\nfactor = lambda: {factor}\nanswer()") for factor in (2, 3)] == [["2"], ["3"]]


@pytest.mark.parametrize("secret", ["bytes", "weights", "unnamed"])
def test_weights_from_memory_are_not_written_unless_the_options_name_a_folder(path, secret):
    options, argument = splice.SessionOptions(), path.read_bytes() if secret == "bytes" else path
    if secret == "weights":
        options.add_initializer("w", np.ones_like(W))
    if secret == "unnamed":
        if not hasattr(os, "memfd_create"):
            pytest.skip("This system has no files in memory.")
        os.write(handle := os.memfd_create("model"), path.read_bytes())
        argument = f"/proc/self/fd/{handle}"
    splice.InferenceSession(argument, options).close()
    assert not list(path.parent.glob("cache/plans/*"))
    options.cache_dir = path.parent / "cache"
    splice.InferenceSession(argument, options).close()
    assert list(path.parent.glob("cache/plans/*.plan"))
