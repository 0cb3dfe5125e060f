"""The user's entry point."""

from __future__ import annotations

import copy
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

from splice.contract import HOST, Device
from splice.errors import InvalidArgument, SessionClosed
from splice.model.load import ModelArgument, Source
from splice.model.overrides import load_as_asked
from splice.model.save import folded_source, save, whole_model
from splice.options import Request, RunOptions, SessionOptions, check_options
from splice.ort.terms import entries
from splice.ort.terms.missing import naming_what_it_lacks
from splice.plugins.aliases import ProviderArgument, read_requests
from splice.plugins.lineup import close_all
from splice.report.explanation import Explanation
from splice.report.trace import Profiler
from splice.runtime import budget
from splice.runtime.engine import Engine, open_engine
from splice.runtime.feeds import ModelMetadata, NodeArg, Port, metadata_of
from splice.runtime.timing import Stopwatch, supervised
from splice.session import pickling
from splice.session.binding import IOBinding
from splice.session.values import OrtValue
from splice.system.locks import Lock
from splice.system.memory import release_memory

Result = TypeVar("Result")
Feeds = Mapping[str, Any]
_IGNORED_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_OWN_ATTRIBUTES = {
    *("_sess_options", "_lock", "_runs", "_executors", "_closers", "_retired", "_profiler", "_profiling_start"),
    *("_engine", "_requests", "_providers", "_provider_options", "_inputs_meta", "_outputs_meta", "_model_bytes"),
}


@naming_what_it_lacks
class InferenceSession:
    """A model, ready to run. Several threads may call `run` at once.

    `providers` lists names, specs or `(name, options)` pairs in order of priority, in place of those appended
    to `sess_options`. With neither, the order is that of the plugins file: by default fused, then numpy.
    `provider_options` may give the options instead, as one dict per provider.
    """

    _engine: Engine | None
    _profiler: Profiler | None
    _executors: dict[int, ThreadPoolExecutor]
    _model_path: str | None

    def __init__(
        self,
        path_or_bytes: ModelArgument,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderArgument] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        for name in sorted(kwargs.keys() - _IGNORED_KEYWORDS):
            warnings.warn(f"InferenceSession has no argument {name!r}. Like onnxruntime, it ignores it.", stacklevel=2)
        options = SessionOptions() if sess_options is None else sess_options
        check_options(options)
        self._model_path = os.fsdecode(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        requests = read_requests(providers, provider_options) or options._providers
        self._begin(copy.copy(options), requests, partial(load_as_asked, path_or_bytes, options), {})
        if options.optimized_model_filepath:
            data, least = (
                options._entries.get(entries.SAVED_DATA_FILE),
                options._entries.get(entries.SAVED_DATA_MIN_BYTES),
            )
            source = folded_source(self._open().folded())
            save(source, Path(options.optimized_model_filepath), data or "", int(least or 1024))

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that every run must feed. Initializers are not among them."""
        return [port.node_arg() for port in self._open().inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return [port.node_arg() for port in self._open().outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that are inputs too. Before IR version 4 all had to be, so there it lists none."""
        engine = self._open()
        return [port.node_arg() for port in engine.overridable.values() if engine.parts.source.skeleton.ir_version > 3]

    def get_modelmeta(self) -> ModelMetadata:
        return metadata_of(self._open().parts.source.skeleton)

    def get_session_options(self) -> SessionOptions:
        """A copy of those with which the session was made."""
        return copy.copy(self._sess_options)

    def get_providers(self) -> list[str]:
        """In order of priority, whether or not they got a node; under onnxruntime's names if those were given."""
        return list(self._open().parts.named)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {name: dict(options) for name, options in self._open().parts.named.items()}

    def set_providers(
        self,
        providers: Sequence[ProviderArgument] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compile the model for other providers. If that fails, the session stays as it was."""
        with self._lock:
            source, shapes = self._open().parts.source, self._open().shapes
            self._adopt(read_requests(providers, provider_options), lambda: source, shapes)
        self._shut_down()

    def disable_fallback(self) -> None:
        """Does nothing. onnxruntime changes providers after one has failed, and Splice never does."""

    def enable_fallback(self) -> None:
        """Does nothing, like `disable_fallback`."""

    def run(
        self, output_names: Iterable[str] | None, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        """One result per name, or the model's outputs for None. The results are the caller's own.

        A name may be that of an output, an inner tensor or a node; a node with several outputs gives a list.
        The first run that asks for a new set of inner tensors compiles a plan for them.
        """
        return self._running(run_options, Engine.run, output_names, input_feed)

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`. `error` is "" or a message."""
        if not callable(callback):
            raise InvalidArgument(f"callback must be a function of (results, user_data, error), but is {callback!r}.")
        feeds = dict(input_feed) if isinstance(input_feed, Mapping) else input_feed

        def work() -> None:
            try:
                results, error = self.run(output_names, feeds, run_options), ""
            except Exception as failure:
                results, error = [], str(failure)
            try:
                callback(results, user_data, error)
            except Exception:
                logging.getLogger("splice").exception("The callback of run_async raised.")

        # By process, since threads do not survive a fork. An executor has no threads until it gets work.
        fresh = ThreadPoolExecutor(self._open().parts.preparer.settings.threads, "splice-async")
        self._executors.setdefault(os.getpid(), fresh).submit(work)

    def run_with_ort_values(
        self, output_names: Iterable[str] | None, input_dict_ort_values: Feeds, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        """Like `run`, with each result as an OrtValue on the host."""
        return [OrtValue(result, HOST) for result in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        """A new, empty set of bindings for `run_with_iobinding`."""
        self._open()
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Run on the bound inputs. It may return before a device has finished; reading a result waits."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise InvalidArgument("run_with_iobinding takes a binding made by this session's io_binding().")
        self._running(run_options, iobinding._run)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | Device = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Zeros on one of the session's devices."""
        device = self.io_binding()._device(device_type, device_id)
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device)

    def resize(self, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
        """Fix the shapes of some inputs and compile for them now. None leaves a dimension open.

        If the model cannot take the shapes, this raises and the session stays as it was.
        """
        with self._lock:
            self._engine = self._open().resized(shapes)

    def explain(self) -> Explanation:
        """Every partition, transfer, declined node and warning."""
        return self._open().explain(Path(self._model_path or "").name)

    def end_profiling(self) -> str:
        """Stop profiling and write the trace. Returns its file's name, or "" if profiling was not on."""
        name = self._profiler.save() if self._profiler else ""
        self._profiler = None
        return name

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start

    def close(self) -> None:
        """Stop the providers' threads and give the memory back: now, or when the runs under way have finished."""
        with self._lock:
            self._engine = None
            self._retire()
        self._executors = {}  # Their threads end once the work that is queued has been answered.
        self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """It holds the weights, so the model's files are not needed again."""
        engine = self._open()
        added = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        return pickling.packed(engine.parts.source, self._sess_options, self._requests, engine.shapes) | {
            "added": added
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        source, options, requests, shapes = pickling.unpacked(state)
        vars(self).update(state["added"])
        self._begin(options, requests, lambda: source, shapes)

    @cached_property
    def _model_bytes(self) -> bytes | None:
        """Programs read onnxruntime's attribute of this name. It is made on demand, to keep no second copy."""
        return None if self._model_path else whole_model(self._open().parts.source).SerializeToString()

    def _begin(
        self, options: SessionOptions, requests: list[Request], source: Callable[[], Source], shapes: Mapping[str, Port]
    ) -> None:
        self._sess_options = options
        self._lock = Lock()
        self._runs: list[None] = []  # A counter that threads can change without a lock.
        self._executors = {}
        self._closers: list[Callable[[], object]] = []
        self._retired: list[Callable[[], object]] = []
        self._profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_start = self._profiler.start_ns if self._profiler else 0
        self._adopt(requests, source, shapes)
        if self._profiler:
            self._profiler.add("Session", "session_initialization", 0, self._profiler.now())

    def _adopt(self, requests: list[Request], source: Callable[[], Source], shapes: Mapping[str, Port]) -> None:
        self._engine = engine = open_engine(source, self._sess_options, requests, shapes)
        self._requests = requests
        self._retire()
        self._closers = [weakref.finalize(self, close_all, engine.parts.members)]
        # Programs read these attributes of onnxruntime's.
        self._providers, self._provider_options = self.get_providers(), self.get_provider_options()
        self._inputs_meta, self._outputs_meta = self.get_inputs(), self.get_outputs()

    def _running(self, options: RunOptions | None, work: Callable[..., Result], *arguments: Any) -> Result:
        self._runs.append(None)  # Before the engine is taken, so that `close` cannot miss this run.
        try:
            if options is None and self._profiler is None and not self._sess_options.memory_limit:
                return work(self._open(), *arguments)
            return self._supervised(options, self._profiler, partial(work, self._open(), *arguments))
        finally:
            self._runs.pop()
            if self._retired:
                self._shut_down()

    def _supervised(self, options: RunOptions | None, profiler: Profiler | None, work: Callable[[], Result]) -> Result:
        if not isinstance(options, RunOptions | None):
            raise InvalidArgument(f"run_options must be a splice.RunOptions, but got {type(options).__name__}.")
        start, stopwatch = (profiler.now(), Stopwatch()) if profiler else (0, None)
        with supervised(options, stopwatch), budget.limited(self._sess_options.memory_limit or None):
            result = work()
        if profiler and stopwatch:
            profiler.add_run(start, stopwatch.records)
        return result

    def _retire(self) -> None:
        self._retired, self._closers = self._retired + self._closers, []

    def _shut_down(self) -> None:
        """Close the providers that no new run can reach, if no run is under way. Each closer works only once."""
        if (retired := self._retired) and not self._runs:
            for close in retired:
                close()
            self._retired = [each for each in self._retired if each not in retired]
            release_memory()

    def _open(self) -> Engine:
        if (engine := self._engine) is None:
            raise SessionClosed("The session is closed. Create a new InferenceSession.")
        return engine
