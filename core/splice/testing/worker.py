"""The provider runs in a process of its own, so that a crash or a hang is a result like any other."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from splice.contract import ProviderSpec
from splice.errors import PluginError, SpliceError
from splice.plugins.config import load_config
from splice.plugins.registry import Registry
from splice.plugins.start import resolve, start
from splice.testing.trial import Subject, Verdict

START_SECONDS = 120  # Importing and starting a provider may take this long, however short the timeout.
Check = Callable[[Any, Subject], Verdict]
Wanted = tuple[str | ProviderSpec, dict[str, Any], Any]
"""A provider, its options and the plugins file."""


class Worker:
    """A process that answers one check at a time. It is started again after a crash or a hang."""

    def __init__(self, wanted: Wanted, timeout: float) -> None:
        self._wanted, self._timeout = wanted, timeout
        self._start()

    def _start(self) -> None:
        # A spec cannot be pickled, so it needs a fork. A name gets a fresh process, safe from the caller's threads.
        context: Any = multiprocessing.get_context("spawn" if isinstance(self._wanted[0], str) else "fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._wanted))
        self._process.start()
        theirs.close()
        self._ready = False

    def wait_until_ready(self) -> Verdict | None:
        """Wait for the provider to start, and return a verdict only if it crashed or hung.

        It raises if the provider does not exist or refuses its options.
        """
        if self._ready:
            return None
        answer = self._receive(max(self._timeout, START_SECONDS))
        if isinstance(answer, SpliceError):
            raise answer
        self._ready = answer is None
        return answer

    def ask(self, check: Check, item: Any) -> Verdict:
        if self._process.exitcode is not None:
            self.stop()
            self._start()
        if verdict := self.wait_until_ready():
            return verdict
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send((check, item))
        return self._receive(self._timeout)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self, seconds: float) -> Any:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            verdict = Verdict("hang", f"no answer came in {seconds:g} s")
        except (EOFError, ConnectionError):
            self._process.join(5)
            code = self._process.exitcode or 0
            ending = signal.Signals(-code).name if code < 0 else f"status {code}"
            verdict = Verdict("crash", f"the process ended with {ending}")
        self.stop()
        return verdict


def _serve(pipe: Connection, wanted: Wanted) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops it.
    faulthandler.disable()
    warnings.simplefilter("ignore", RuntimeWarning)  # The cases overflow on purpose.
    try:
        registry = Registry(load_config(wanted[2]))
        spec, options = resolve(registry, wanted[:2])
        rewriters = registry.rewriters((), [wanted[0]] if isinstance(wanted[0], str) else [])
        start(spec, options).close()
    except SpliceError as error:
        pipe.send(error if type(error).__module__ == PluginError.__module__ else PluginError(str(error)))
        return
    gc.freeze()  # So that collections skip all that the imports made.
    pipe.send(None)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            check, item = pipe.recv()
            pipe.send(check(item, Subject(spec, options, [each.plugin for each in rewriters])))
