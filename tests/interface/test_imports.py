"""What each part of Splice imports."""

import ast
import graphlib
import pkgutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import splice.runtime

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
    [f"import {', '.join(RUNTIME)}", "from splice import SessionOptions, ProviderSpec, Device, Lock, Explanation"],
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
