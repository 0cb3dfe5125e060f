"""Run sklearn-onnx's own tests through `splice.compat`, and list those that pass only on onnxruntime.

    python scripts/sklearn_onnx.py [--folder DIR] [--workers N] [TEST...]

It runs on Linux, in an environment with Splice's extra `test` and pandas. The tests come from sklearn-onnx's source
distribution, and run without a network, since some would download data. Only those that do not pass on Splice are
run on onnxruntime.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
VERSION = "1.20.0"
LIBRARIES = ("onnxruntime", "pandas", "pytest", "sklearn", "xdist")
TOOLS = ("localedef", "unshare")
WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net")
ON_SPLICE = (sys.executable, "-m", "splice.compat")
ON_ONNXRUNTIME = (sys.executable,)

_GAUSSIAN = "test_sklearn_gaussian_process_regressor.py::TestSklearnGaussianProcessRegressor"
TOO_SLOW = f"{_GAUSSIAN}::test_x_issue_789_cdist"
"""Before it opens a session, scikit-learn inverts a matrix of 7,500 rows at each step of a search."""

_DICTS = "test_sklearn_dict_vectorizer_converter.py::TestSklearnDictVectorizerConverter::test_model_dict_vectorizer"
WRONG = {
    f"{_GAUSSIAN}::test_gpr_rbf_fitted_return_std_true": (
        "its fit is unseeded, and some fits fail a check of onnx.reference, whichever runtime is installed"
    ),
    f"{_DICTS}_pipeline_boolean": "it ends early if the model is refused, and else feeds four dicts to one map",
    f"{_DICTS}_pipeline_int": "it ends early if the feed is refused, and else wants shape [3] for a row of [1, 3]",
    "test_sklearn_local_outlier_factor.py::TestSklearnLocalOutlierForest::test_local_outlier_factor_cdist_p3": (
        "it ends early if the model is refused, and else wants seven decimals of a float32 of 32"
    ),
}
"""The tests that ask for more than a runtime owes, each with the reason."""


def fetch(folder: Path) -> Path:
    """The unpacked source distribution, which holds both the package and its tests."""
    source = folder / f"skl2onnx-{VERSION}"
    if not source.exists():
        wanted = ["--no-deps", "--no-binary", "skl2onnx", f"skl2onnx=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, *wanted], check=True)
        shutil.unpack_archive(folder / f"{source.name}.tar.gz", folder, filter="data")
    return source


def compile_locale(folder: Path) -> None:
    """Make the locale that onnxruntime's StringNormalizer needs, so that it need not be installed."""
    if not (folder / "en_US.UTF-8/LC_CTYPE").exists():
        folder.mkdir(exist_ok=True)
        subprocess.run(["localedef", "--inputfile", "en_US", "--charmap", "UTF-8", folder / "en_US.UTF-8"], check=True)


def run_tests(python: Sequence[str], source: Path, tests: Sequence[str], workers: int, report: Path) -> dict[str, bool]:
    """Whether each test passed, by its name. A file that cannot be imported counts as one test."""
    variables = {
        "LOCPATH": str(source.parent / "locales"),
        "ORT_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")])),
    }
    settings = ["-c", os.devnull, "--rootdir", ".", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    settings += ["--deselect", TOO_SLOW]
    output = ["-q", "--no-summary", f"--junitxml={report}", "-o", "junit_family=xunit1"]
    report.unlink(missing_ok=True)
    command = [*WITHOUT_NETWORK, *python, "-m", "pytest", "-n", str(workers), *settings, *output, *tests]
    status = subprocess.run(command, cwd=source / "tests", env=os.environ | variables).returncode
    if status not in (0, 1):  # pytest gives 1 if a test failed.
        sys.exit(f"pytest did not run the tests to their end: its status is {status}.")
    passed: dict[str, bool] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        file, owner = case.attrib["file"], case.attrib["classname"]
        module, *classes = owner.split(".")
        name = "::".join([f"{module}.py", *classes, case.attrib["name"]]) if owner else file
        clean = all(case.find(outcome) is None for outcome in ("failure", "error", "skipped"))
        passed[name] = passed.get(name, True) and clean
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tests", nargs="*", metavar="TEST", help="such as test_sklearn_pipeline.py (default: all)")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/sklearn-onnx", help="for the tests and reports")
    parser.add_argument("--workers", type=int, default=2, help="processes that run tests (default: 2)")
    arguments = parser.parse_args()
    missing = [name for name in LIBRARIES if not find_spec(name)] + [name for name in TOOLS if not shutil.which(name)]
    if missing:
        parser.error(f"Install what is missing: {', '.join(missing)}.")
    start, folder = time.monotonic(), arguments.folder.resolve()
    source = fetch(folder)
    compile_locale(folder / "locales")

    ours = run_tests(ON_SPLICE, source, arguments.tests, arguments.workers, folder / "splice.xml")
    rest = sorted(name for name, passed in ours.items() if not passed)
    theirs = run_tests(ON_ONNXRUNTIME, source, rest, arguments.workers, folder / "onnxruntime.xml") if rest else {}
    only_theirs = sorted(name for name, passed in theirs.items() if passed)

    for name in only_theirs:
        print(f"{name}: {WRONG.get(name, 'FAILS ONLY ON SPLICE')}")
    print(f"{len(ours) - len(rest)} of {len(ours)} tests pass on Splice, and {len(only_theirs)} more on onnxruntime.")
    print(f"{TOO_SLOW} is left out, since its model is very slow to fit.")
    print(f"That took {time.monotonic() - start:.0f} s. The reports are in {folder}.")
    return 1 if set(only_theirs) - set(WRONG) else 0


if __name__ == "__main__":
    sys.exit(main())
