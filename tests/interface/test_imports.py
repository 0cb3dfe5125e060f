"""What each part of Splice imports."""

import ast
import graphlib
import os
import pkgutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import splice.runtime
from support.models import model

COMPILER = {"onnx", "onnx_ir", "onnx_shape_inference", "sympy", "llvmlite", "google", "torch"}
RUNTIME = [f"splice.runtime.{module.name}" for module in pkgutil.iter_modules(splice.runtime.__path__)]


def packages_loaded_by(statement):
    """The packages outside the standard library that the statement adds to a new process."""
    script = f"import sys\nbefore = set(sys.modules)\n{statement}\nprint(*set(sys.modules) - before)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    names = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    return {name for name in names if not name.startswith("_")}


def test_importing_splice_loads_no_other_package():
    assert packages_loaded_by("import splice; splice.errors.Fail; splice.__version__") == {"splice"}


@pytest.mark.parametrize(
    "statement",
    [
        f"import {', '.join(RUNTIME)}",
        "from splice import SessionOptions, ProviderSpec, Device, ForkSafeLock, Explanation",
    ],
    ids=["the runtime", "options, contract and report"],
)
def test_what_runs_a_plan_needs_numpy_alone(statement):
    assert packages_loaded_by(statement) == {"splice", "numpy"}


def test_finding_a_provider_loads_no_compiler():
    statement = "from splice.plugins.registry import Registry; Registry().listings()"
    loaded = packages_loaded_by(statement)
    assert {"splice_fused", "splice_numpy", "splice_torch"} <= loaded
    assert loaded & COMPILER == set()


@pytest.mark.parametrize("package", ["splice", "splice_partitioner", "splice_fused", "splice_numpy", "splice_torch"])
def test_no_module_is_in_an_import_circle(package):
    """Imports within functions count, and so does a package's `__init__`, which import-linter leaves out."""
    folder = Path(find_spec(package).origin).parent
    files = {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in folder.rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in files else node.module for name in names)

    edges = {module: files.keys() & set(imported(path)) for module, path in files.items()}
    assert any(edges.values())
    assert sorted(graphlib.TopologicalSorter(edges).static_order()) == sorted(files)


def output_of(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    return done.stdout + done.stderr


def test_threads_may_use_their_first_names_at_once():
    script = """import threading, splice
names = ["OrtValue", "IOBinding", "InferenceSession", "SessionOptions", "OpTable", "OrtMemType"]
threads = [threading.Thread(target=getattr, args=(splice, name)) for name in names]
for thread in threads: thread.start()
for thread in threads: thread.join()
print("done")"""
    assert output_of(script) == "done\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system has no fork.")
def test_a_child_that_is_forked_during_another_threads_first_use_can_use_the_name():
    script = """import os, signal, sys, threading, time, warnings, splice
warnings.simplefilter("ignore")
threading.Thread(target=lambda: splice.InferenceSession).start()
while "splice.session" not in sys.modules: time.sleep(0.001)
if not (pid := os.fork()):
    signal.alarm(60)
    splice.InferenceSession
    os._exit(0)
print(os.waitpid(pid, 0)[1])"""
    assert output_of(script) == "0\n"


def test_a_thread_that_outlives_the_main_one_can_open_a_session():
    script = f"""import threading, splice
def work():
    threading.main_thread().join()
    print(splice.InferenceSession({model("(float[1] x) => (y) { y = Neg(x) }")!r}).run(None, {{"x": [2]}})[0])
threading.Thread(target=work).start()"""
    assert output_of(script) == "[-2.]\n"
