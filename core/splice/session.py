"""The user's entry point."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from splice.binding import IOBinding
from splice.contract import HOST, ProviderSpec
from splice.cores import usable_cores
from splice.engine import Engine, Parts
from splice.errors import InvalidArgument, SessionClosed
from splice.explanation import Explanation
from splice.log import Log
from splice.memory import few_collections, release_memory
from splice.model.context import Settings
from splice.model.load import ModelArgument, load
from splice.model.prepare import Preparer
from splice.options import Request, SessionOptions, check_options
from splice.plan.compiler import wanted_whole
from splice.plugins.config import built_in, load_config
from splice.plugins.lineup import Member, start, start_lineup
from splice.plugins.registry import FALLBACK, Registry
from splice.signature import NodeArg
from splice.values import OrtValue

Result = TypeVar("Result")
ProviderArgument = str | ProviderSpec | tuple[str | ProviderSpec, Mapping[str, Any]]


class InferenceSession:
    """A model, ready to run. Several threads may call `run` at once.

    `providers` lists names, specs or `(name, options)` pairs in order of priority, in place of those appended
    to `sess_options`. With neither, the order is that of the plugins file: by default fused, then numpy.
    """

    def __init__(
        self,
        path_or_bytes: ModelArgument,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderArgument] | None = None,
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        check_options(options)
        settings = Settings(
            int(options.intra_op_num_threads) or usable_cores(),
            bool(options.bind_threads),
            int(options.graph_optimization_level),
            bool(options.enable_cpu_mem_arena),
        )
        registry = Registry(load_config(options.plugins_file), options.partitioner)
        members = start_lineup(registry, _requests(providers) or options._providers, options.allow_fallback)
        self._close_providers = weakref.finalize(self, _close, members)
        self._lock = threading.Lock()
        self._runs: list[None] = []  # A counter that threads can change without a lock.
        try:
            preparer = Preparer(
                settings, start(Registry(built_in()).find(FALLBACK), {}).provider, partial(wanted_whole, members)
            )
            log = Log(options.log_severity_level)
            parts = Parts(load(path_or_bytes), members, preparer, registry.partition, log)
            with few_collections():
                self._engine: Engine | None = Engine(parts, {})
        except BaseException:
            self._close_providers()
            raise

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that every run must feed. Initializers are not among them."""
        return [port.node_arg() for port in self._open().inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return [port.node_arg() for port in self._open().outputs]

    def get_providers(self) -> list[str]:
        """The session's providers in order of priority, whether or not they got a node."""
        return [member.name for member in self._open().parts.members]

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """One result per name, or the model's outputs for None. The results are the caller's own.

        A name may be that of an output, an inner tensor or a node; a node with several outputs gives a list.
        The first run that asks for a new set of inner tensors compiles a plan for them.
        """
        return self._running(Engine.run, output_names, input_feed)

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any]
    ) -> list[OrtValue]:
        """Like `run`, with each result as an OrtValue on the host."""
        return [OrtValue(result, HOST) for result in self.run(output_names, input_dict_ort_values)]

    def io_binding(self) -> IOBinding:
        """A new, empty set of bindings for `run_with_iobinding`."""
        self._open()
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding) -> None:
        """Run on the bound inputs. It may return before a device has finished; reading a result waits."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise InvalidArgument("run_with_iobinding takes a binding made by this session's io_binding().")
        self._running(iobinding._run)

    def resize(self, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
        """Fix the shapes of some inputs and compile for them now. None leaves a dimension open.

        If the model cannot take the shapes, this raises and the session stays as it was.
        """
        with self._lock:
            self._engine = self._open().resized(shapes)

    def explain(self) -> Explanation:
        """Every partition, transfer, declined node and warning."""
        return self._open().explain()

    def close(self) -> None:
        """Stop the providers' threads and give the memory back: now, or when the runs under way have finished."""
        with self._lock:
            self._engine = None
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _running(self, work: Callable[..., Result], *arguments: Any) -> Result:
        self._runs.append(None)  # Before the engine is taken, so that `close` cannot miss this run.
        try:
            return work(self._open(), *arguments)
        finally:
            self._runs.pop()
            if self._engine is None:
                self._shut_down()

    def _shut_down(self) -> None:
        if not self._runs and self._close_providers.alive:
            self._close_providers()
            release_memory()

    def _open(self) -> Engine:
        if (engine := self._engine) is None:
            raise SessionClosed("The session is closed. Create a new InferenceSession.")
        return engine


def _requests(providers: Sequence[ProviderArgument] | None) -> list[Request]:
    if providers is not None and not isinstance(providers, list | tuple):
        raise InvalidArgument(f"providers must be a list, such as ['fused', 'numpy'], but is {providers!r}.")
    requests: list[Request] = []
    for entry in providers or ():
        match entry:
            case (provider, Mapping() as options):
                requests.append((provider, dict(options)))
            case str() | ProviderSpec():
                requests.append((entry, {}))
            case _:
                raise InvalidArgument(f"A provider is a name, a ProviderSpec or (name, options), but got {entry!r}.")
    return requests


def _close(members: Sequence[Member]) -> None:
    for member in members:
        member.close()
