"""Run a program with Splice in place of onnxruntime."""

import os
import runpy
import sys
from importlib.util import find_spec

from splice.ort.install import SITE, install_as_onnxruntime

USAGE = "usage: python -m splice.compat (SCRIPT | -m MODULE) [ARGUMENT]..."


def main(arguments: list[str]) -> int:
    match arguments:
        case ["-h" | "--help", *_]:
            print(f"{USAGE}\n\n{__doc__}")
        case ["-m", module, *rest]:
            _install()
            if not find_spec(module.partition(".")[0]):
                return _refuse(f"There is no module {module!r}. Install it, or check its name.")
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                return _refuse(f"The script {script} does not exist. Check the path.")
            if not sys.flags.safe_path:  # As for `python SCRIPT`: its folder, in place of the working directory.
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            _install()
            sys.argv = arguments
            runpy.run_path(script, run_name="__main__")
        case _:
            return _refuse(USAGE)
    return 0


def _install() -> None:
    """Put Splice in place, also for the programs that this one starts. They must be able to import splice."""
    install_as_onnxruntime()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 2
