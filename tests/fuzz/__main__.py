"""The long runs. From the folder `tests`:

    python -m fuzz graphs|stored|rounded|files|text FIRST_SEED END_SEED [--failures DIR]

Seeds run in child processes, so that a crash or a hang is a finding like any other. Each finding is a line, and a
failing graph is shrunk and saved in the layout that `splice conform NAME --cases DIR` reads.
"""

import argparse
import faulthandler
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import time
import warnings
from pathlib import Path

from fuzz import IN_PEER

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

SEEDS_PER_CHILD = 500  # Generated code is never unloaded.
MAX_SECONDS = 60  # Of processor time, for one seed.


def work(check, seeds, progress, folder):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for progress[0] in seeds:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        for finding in check(progress[0], folder):
            progress[1] += 1
            print(f"{progress[0]}: {' '.join(finding.split())[:400]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=["graphs", "stored", "rounded", "files", "text"])
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--failures", type=Path, default=Path("fuzz-failures"))
    arguments = parser.parse_args()
    module = importlib.import_module(f"fuzz.{arguments.kind}")
    check = module.findings
    if hasattr(module, "warm_up"):
        module.warm_up()
    importlib.import_module("splice_torch.provider")  # Once, and not in every child.
    gc.freeze()
    gc.set_threshold(50_000)
    context = multiprocessing.get_context("fork")
    progress, seed, start = context.RawArray("q", 2), arguments.first, time.monotonic()
    while seed < arguments.end:
        seeds = range(seed, min(seed + SEEDS_PER_CHILD, arguments.end))
        child = context.Process(target=work, args=(check, seeds, progress, arguments.failures))
        child.start()
        child.join()
        if IN_PEER.value:
            IN_PEER.value = False
            print(f"# {progress[0]}: onnxruntime crashed")
        elif child.exitcode:
            progress[1] += 1
            print(f"{progress[0]}: {'hang' if child.exitcode == -signal.SIGPROF else f'crash ({child.exitcode})'}")
        seed = progress[0] + 1
        seconds = time.monotonic() - start
        print(f"# {seed - arguments.first:,} seeds, {progress[1]} findings, {seconds:.0f} s", flush=True)
    return bool(progress[1])


if __name__ == "__main__":
    sys.exit(main())
