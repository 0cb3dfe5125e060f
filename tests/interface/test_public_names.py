"""The public surface changes only on purpose. After a change, run `python tests/support/reference.py`.

A line of names.txt that was released may gain optional parameters, and may not go.
"""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import splice
from support import reference


def test_the_public_names_and_signatures_are_those_listed():
    assert reference.listing().splitlines() == reference.LISTING.read_text(encoding="utf-8").splitlines()


def test_the_reference_is_made_from_the_docstrings():
    assert reference.page().splitlines() == reference.PAGE.read_text(encoding="utf-8").splitlines()


def test_every_public_name_and_method_says_what_it_is():
    entries = [entry for module in reference.MODULES for entry in reference.entries(module)]
    silent = [entry.name for entry in entries if not entry.doc]
    silent += [
        f"{entry.name}.{each.name}" for entry in entries for each in entry.members if each.signature and not each.doc
    ]
    assert silent == []


def test_a_type_checker_sees_the_names_that_are_loaded_lazily():
    imports = [node for node in ast.walk(ast.parse(inspect.getsource(splice))) if isinstance(node, ast.ImportFrom)]
    seen = {alias.name: node.module for node in imports for alias in node.names if alias.asname == alias.name}
    assert seen == {"errors": "splice", "ForkSafeLock": "splice.system.locks"} | {
        name: f"splice.{home}" for name, home in splice._HOMES.items()
    }
    assert set(splice.__all__) <= set(dir(splice))


RELEASED_PATHS = {
    "session": "InferenceSession",
    "options": "SessionOptions RunOptions GraphOptimizationLevel ExecutionMode ExecutionOrder",
    "contract": "HOST Device ProviderSpec Claim Decline Partition Subgraph Timing",
    "optable": "OpTable",
    "signature": "NodeArg ModelMetadata",
    "values": "OrtValue",
    "explanation": "Explanation",
    "forest": "Forest",
    "geometry": "WindowAxis",
    "sampling": "ResizeAxis",
    "compat.hints": "OrtAllocatorType OrtArenaCfg OrtMemoryInfo OrtMemType",
    "compat": "install_as_onnxruntime",
}


@pytest.mark.parametrize("path", RELEASED_PATHS)
def test_the_paths_that_released_pickles_name_lead_to_their_classes(path):
    module = importlib.import_module(f"splice.{path}")
    for name in RELEASED_PATHS[path].split():
        assert getattr(module, name) is getattr(splice, name)


def test_only_aliases_lie_loose_in_the_core():
    loose = {path.name: path.read_text(encoding="utf-8") for path in Path(splice.__file__).parent.glob("*.py")}
    assert {name for name, text in loose.items() if text.count("\n") > 1} == {"__init__.py", "errors.py", "version.py"}
