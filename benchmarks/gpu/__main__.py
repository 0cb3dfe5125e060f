"""Check the torch provider on a GPU, and time it beside PyTorch and onnxruntime.

It needs no network, and runs from a checkout in which Splice is not installed. It goes on after a failure, writes one
report, and exits with 1 if there was a fault.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu import plan
from benchmarks.gpu.channel import FAULT, PASSED
from benchmarks.gpu.report import Report
from benchmarks.gpu.supervisor import Supervisor

CLOSING_SECONDS = 10  # Kept back from the deadline, to end the jobs, write the report and delete the models.
MAX_COMPILE_THREADS = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for the same at small sizes")
    parser.add_argument("--models", nargs="+", choices=plan.MODELS, default=plan.MODELS)
    parser.add_argument("--precisions", nargs="+", choices=plan.PRECISIONS, default=plan.PRECISIONS)
    parser.add_argument("--no-checks", dest="checks", action="store_false", help="leave out the checks")
    parser.add_argument("--no-timings", dest="timings", action="store_false", help="leave out the timings")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out all that compiles")
    parser.add_argument("--minutes", type=float, default=8, help="end within this time (default: 8)")
    parser.add_argument("--report", type=Path, default=plan.ROOT / "build/gpu.md", help="(default: build/gpu.md)")
    arguments = parser.parse_args()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", arguments.device):
        parser.error(f"--device must be cuda, cuda:N or cpu, but is {arguments.device!r}.")
    if not arguments.minutes > 0:
        parser.error(f"--minutes must be positive, but is {arguments.minutes}.")
    try:
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--report must be a path that can be written: {error}")
    if arguments.report.is_dir():
        parser.error(f"--report must name a file, but {arguments.report} is a folder.")
    return arguments


def job_environment(folder: Path, device: str) -> dict[str, str]:
    """The variables with which a job finds this checkout, keeps to one thread, and starts from empty caches."""
    sources = [str(plan.ROOT / name) for name in (".", "core", "partitioner", "providers")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "SPLICE_CACHE_DIR": str(folder / "splice"),
    }
    # Without bytecode, each job would spend longer on importing torch than on most of its work.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    torch = find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():
        environment["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    if device == "cpu":  # Inductor would probe the C++ compiler for longer than it then compiles.
        environment["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    if index := device.partition(":")[2]:  # The CUDA tests use the current GPU, so the chosen one becomes the only one.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = visible.split(",")[int(index) : int(index) + 1] if visible is not None else [index]
        environment["CUDA_VISIBLE_DEVICES"] = "".join(chosen)
    return environment


def run(wanted: plan.Plan, supervisor: Supervisor, environment: dict[str, str]) -> None:
    supervisor.run([wanted.machine_job()], 1, environment)
    machine = supervisor.results[plan.MACHINE]
    if machine.status == PASSED:
        jobs, slots = wanted.jobs(machine.facts["has_peer"]), machine.facts["slots"]
        threads = min(max(slots // max(len(jobs), 1), 1), MAX_COMPILE_THREADS)
        supervisor.run(jobs, slots, {**environment, "TORCHINDUCTOR_COMPILE_THREADS": str(threads)})


def main() -> int:
    start = time.monotonic()
    arguments = parse_arguments()
    wanted = plan.Plan(
        device=arguments.device.partition(":")[0],
        models=[name for name in plan.MODELS if name in arguments.models],
        precisions=[name for name in plan.PRECISIONS if name in arguments.precisions],
        checks=arguments.checks,
        timings=arguments.timings,
        compile=arguments.compile,
    )
    seconds = arguments.minutes * 60
    deadline = start + max(seconds - CLOSING_SECONDS, seconds / 2)
    with tempfile.TemporaryDirectory(prefix="splice-gpu-", ignore_cleanup_errors=True) as folder:
        supervisor = Supervisor(plan.ROOT, Path(folder), deadline)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: supervisor.interrupt())
        try:
            run(wanted, supervisor, job_environment(Path(folder), arguments.device))
        finally:
            report = Report(wanted, supervisor.results, supervisor.spent, time.monotonic() - start)
            report.write(arguments.report)
    with suppress(BrokenPipeError):
        print(f"\n{report.compact()}\nThe whole report is in {arguments.report}", flush=True)
    return int(supervisor.interrupted or any(result.status == FAULT for result in supervisor.results.values()))


if __name__ == "__main__":
    sys.exit(main())
