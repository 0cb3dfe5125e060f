import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(("arguments", "heading"), [([], "OPERATOR"), (["--markdown"], "| Operator |")])
def test_the_sweep_runs_and_its_answers_agree(arguments, heading):
    command = [sys.executable, "-m", "benchmarks.operators", "Relu", "ml.ZipMap", "ms.Unique", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    assert heading in done.stdout and "3 cases." in done.stdout and "Without a case:" in done.stdout
