"""A job's process: `python -m benchmarks.gpu.worker DESCRIPTOR FOLDER TASK ARGUMENTS`."""

import faulthandler
import json
import os
import signal
import socket
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.gpu.channel import Channel


def main(descriptor: str, folder: str, task: str, arguments: str) -> None:
    log = os.dup(sys.stderr.fileno())  # pytest redirects the original.
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    module, _, function = task.rpartition(".")
    channel = Channel(socket.socket(fileno=int(descriptor)), Path(folder))
    getattr(import_module(f"benchmarks.gpu.{module}"), function)(channel, **json.loads(arguments))
    os._exit(0)  # An orderly exit takes seconds with torch loaded, and would wait for a thread that hangs.


if __name__ == "__main__":
    main(*sys.argv[1:])
