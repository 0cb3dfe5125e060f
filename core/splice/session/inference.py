"""The user's entry point."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from splice.contract import HOST, Device
from splice.errors import InvalidArgument, SessionClosed
from splice.model.files import ModelArgument
from splice.options import ProviderArgument, Request, RunOptions, SessionOptions, check_options, read_requests
from splice.ort.terms.adapters import with_adapters
from splice.ort.terms.devices import OrtDevice, OrtMemoryInfo, memory_of
from splice.ort.terms.entries import check_assignment_recorded
from splice.ort.terms.missing import naming_what_it_lacks
from splice.ort.terms.model_config import apply_model_config, wants_model_config
from splice.ort.terms.session import PUBLISHED, SessionExtras, ignore_keywords, publish
from splice.runtime import budget
from splice.runtime.engine import Engine
from splice.runtime.plan import Plan
from splice.runtime.ports import ModelMetadata, NodeArg
from splice.runtime.supervision import supervised
from splice.runtime.timing import Stopwatch
from splice.session.background import Background
from splice.session.binding import IOBinding
from splice.session.lifetime import Lifetime
from splice.session.model import Model
from splice.session.opening import Opened, Shapes, check_restrictions, open_model
from splice.session.values import OrtValue
from splice.session.vector import OrtValueVector
from splice.system.imports import imported
from splice.system.locks import ForkSafeLock
from splice.system.once import once

if TYPE_CHECKING:
    from splice.ort.terms.assignment import OrtEpAssignedSubgraph
    from splice.report.explanation import Explanation
    from splice.report.trace import Profiler

_ASSIGNMENT = "splice.ort.terms.assignment"

Result = TypeVar("Result")
Feeds = Mapping[str, Any]
_NOT_PICKLED = PUBLISHED | {
    "_background",
    "_lifetime",
    "_lock",
    "_opened",
    "_profiler",
    "_profiling_start",
    "_requests",
    "_sess_options",
}


@naming_what_it_lacks
class InferenceSession(SessionExtras):
    """A model, ready to run. Several threads may call `run` at once.

    `providers` lists names, specs or `(name, options)` pairs in order of priority, in place of those appended
    to `sess_options`. With neither, the order is that of the plugins file: by default fused, then numpy.
    `provider_options` may give the options instead, as one dict per provider.
    """

    _opened: Opened | None
    _profiler: Profiler | None
    _model_path: str | None

    def __init__(
        self,
        path_or_bytes: ModelArgument,
        sess_options: SessionOptions | None = None,
        providers: Sequence[ProviderArgument] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        ignore_keywords(kwargs)
        options = SessionOptions() if sess_options is None else sess_options
        check_options(options)
        self._model_path = os.fsdecode(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        requests = read_requests(providers, provider_options) or options._providers
        options = copy.copy(options)
        check_restrictions(options, requests)
        read: Callable[[], Model] = partial(Model.read, path_or_bytes, options)
        if wants_model_config(kwargs):
            read = _configured_by_model(read, options)
        self._begin(options, requests, read, {})
        if options.optimized_model_filepath:
            self._open().save_folded(options)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that every run must feed. Initializers are not among them."""
        return [port.node_arg() for port in self._open().engine.inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        """The model's outputs, with the types and shapes that inference finds."""
        return [port.node_arg() for port in self._open().engine.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The initializers that are inputs too. Before IR version 4 all had to be, so there it lists none."""
        signature = self._open().engine.signature
        return [port.node_arg() for port in signature.overridable.values()] if signature.overrides_intended else []

    def get_modelmeta(self) -> ModelMetadata:
        """What the model's file says about the model."""
        return copy.deepcopy(self._open().engine.signature.metadata)

    def get_session_options(self) -> SessionOptions:
        """A copy of the options with which the session was made."""
        return copy.copy(self._sess_options)

    def get_providers(self) -> list[str]:
        """The providers in order of priority, with a node or not. If onnxruntime's names were given, under those."""
        return list(self._open().lineup.named)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        """The options that each provider was asked for with."""
        return {name: dict(options) for name, options in self._open().lineup.named.items()}

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """The nodes by provider, as objects with `ep_name` and `get_nodes()`. `explain()` tells more.

        As in onnxruntime, the config entry `session.record_ep_graph_assignment_info` must be "1".
        """
        opened = self._open()
        check_assignment_recorded(self._sess_options._entries)
        graphs = imported("splice.model.source").all_graphs(opened.source.skeleton)
        names = {node.name for graph in graphs for node in graph.node}
        return list(imported(_ASSIGNMENT).assigned_subgraphs(opened.engine.current.plan, self.get_providers(), names))

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """For each input, the memory in which it is first read. A feed that lies there is not copied."""
        return self._memory_infos(self.get_inputs(), imported(_ASSIGNMENT).input_devices(self._plan()))

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """For each output, the memory in which it is made."""
        return self._memory_infos(self.get_outputs(), imported(_ASSIGNMENT).output_devices(self._plan()))

    def set_providers(
        self,
        providers: Sequence[ProviderArgument] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compile the model for other providers. If that fails, the session stays as it was."""
        with self._lock:
            model, shapes = self._open().planner.model, self._open().shapes
            self._adopt(read_requests(providers, provider_options), lambda: model, shapes)
        self._lifetime.close_retired()

    def run(
        self, output_names: Iterable[str] | None, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        """One result per name, or the model's outputs for None. The results are the caller's own.

        A name may be that of an output, an inner tensor or a node; a node with several outputs gives a list.
        The first run that asks for a new set of inner tensors compiles a plan for them.
        """
        if run_options is not None:
            input_feed = self._adapted(input_feed, run_options)
        return self._lifetime.running(self._with_engine, run_options, Engine.run, output_names, input_feed)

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
        threads = self._open().planner.settings.threads
        run = partial(self.run, output_names, feeds, run_options)
        self._background.submit(threads, run, lambda results, error: callback(results, user_data, error))

    def run_with_ort_values(
        self, output_names: Iterable[str] | None, input_dict_ort_values: Feeds, run_options: RunOptions | None = None
    ) -> OrtValueVector:
        """Like `run`, with each result as an OrtValue on the host."""
        return OrtValueVector(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        """A new, empty set of bindings for `run_with_iobinding`."""
        self._open()
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Run on the bound inputs. It may return before a device has finished; reading a result waits."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise InvalidArgument("run_with_iobinding takes a binding made by this session's io_binding().")
        feeds = self._adapted(iobinding._inputs, run_options)
        self._lifetime.running(self._with_engine, run_options, iobinding._run, feeds)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str | Device | OrtDevice = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Zeros on one of the session's devices."""
        device = self.io_binding()._device(device_type, device_id, vendor_id)
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device)

    def resize(self, shapes: Mapping[str, Sequence[int | str | None]]) -> None:
        """Fix the shapes of some inputs and compile for them now. None leaves a dimension open.

        If the model cannot take the shapes, this raises and the session stays as it was.
        """
        with self._lock:
            self._opened = self._open().resized(shapes)

    def explain(self, input_feed: Feeds | None = None) -> Explanation:
        """Every partition, transfer, declined node and warning. With fixed shapes, those of the last run.

        Given feeds, it runs the model a few times, and adds each partition's time and each transfer's bytes.
        """
        title = Path(self._model_path or "").name
        if input_feed is None:
            return self._open().explain(title)
        return self._lifetime.running(self._supervised, None, None, lambda: self._open().explain(title, input_feed))

    def end_profiling(self) -> str:
        """Stop profiling and write the trace. Returns its file's name, or "" if profiling was not on."""
        name = self._profiler.save() if self._profiler else ""
        self._profiler = None
        return name

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, in nanoseconds since the epoch. 0 if it was never on."""
        return self._profiling_start

    def close(self) -> None:
        """Stop the providers' threads and give the memory back: now, or when the runs under way have finished.

        It waits until the session's plans are stored.
        """
        with self._lock:
            writer = self._opened and self._opened.planner.closing.writer
            self._opened = None
            self._lifetime.retire()
        self._background.close()
        if writer:
            writer.finish_quietly()
        self._lifetime.close_retired()
        if writer:
            writer.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle. It holds the weights, so the model's files are not needed again."""
        opened = self._open()
        added = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        pickling = imported("splice.session.pickling")
        return pickling.packed(pickling.Saved(opened.source, self._sess_options, self._requests, opened.shapes, added))

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = imported("splice.session.pickling").unpacked(state)
        vars(self).update(saved.added)
        self._begin(saved.options, saved.requests, lambda: Model(None, saved.options, saved.source), saved.shapes)

    @once
    def _model_bytes(self) -> bytes | None:
        """The model, unless it came from a path. It is made on demand, to keep no second copy."""
        if self._model_path:
            return None
        return imported("splice.model.save").whole_model(self._open().source).SerializeToString()

    def _begin(
        self, options: SessionOptions, requests: list[Request], read: Callable[[], Model], shapes: Shapes
    ) -> None:
        self._sess_options = options
        self._lock = ForkSafeLock()
        self._lifetime = Lifetime()
        self._background = Background()
        self._profiler = None
        if options.enable_profiling:
            self._profiler = imported("splice.report.trace").Profiler(options.profile_file_prefix)
        self._profiling_start = self._profiler.start_ns if self._profiler else 0
        self._adopt(requests, read, shapes)
        if self._profiler:
            self._profiler.add("Session", "session_initialization", 0, self._profiler.now())

    def _adopt(self, requests: list[Request], read: Callable[[], Model], shapes: Shapes) -> None:
        """Open the model on these providers, and retire any that the session had."""
        self._opened = opened = open_model(read, self._sess_options, requests, shapes, self._lifetime.chores)
        self._requests = requests
        self._lifetime.adopt(opened.planner.closing)
        publish(self)

    def _plan(self) -> Plan:
        return self._open().engine.current.plan

    def _memory_infos(self, ports: Sequence[NodeArg], devices: Mapping[str, str]) -> list[OrtMemoryInfo]:
        arena = bool(self._sess_options.enable_cpu_mem_arena)
        return [memory_of(devices.get(port.name, HOST.name), arena) for port in ports]

    def _adapted(self, feeds: Feeds, options: RunOptions | None) -> Feeds:
        """The feeds with the parameters of the active adapters. Arguments of a wrong type are left to the run."""
        if not (isinstance(options, RunOptions) and options._adapters and isinstance(feeds, Mapping)):
            return feeds
        engine = self._open().engine
        return with_adapters(feeds, options._adapters, engine.signature.overridable, engine.inputs)

    def _with_engine(self, options: RunOptions | None, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work` with the engine and the arguments."""
        engine = (self._opened or self._open()).engine  # A small model's run feels each call.
        if options is None and self._profiler is None and not self._sess_options.memory_limit:
            return work(engine, *arguments)
        return self._supervised(options, self._profiler, partial(work, engine, *arguments))

    def _supervised(self, options: RunOptions | None, profiler: Profiler | None, work: Callable[[], Result]) -> Result:
        if not isinstance(options, RunOptions | None):
            raise InvalidArgument(f"run_options must be a splice.RunOptions, but got {type(options).__name__}.")
        start, stopwatch = (profiler.now(), Stopwatch()) if profiler else (0, None)
        with supervised(options, stopwatch), budget.limited(self._sess_options.memory_limit or None):
            result = work()
        if profiler and stopwatch:
            profiler.add_run(start, stopwatch.records)
        return result

    def _open(self) -> Opened:
        opened = self._opened
        if opened is None:
            raise SessionClosed("The session is closed. Create a new InferenceSession.")
        return opened


def _configured_by_model(read: Callable[[], Model], options: SessionOptions) -> Callable[[], Model]:
    """Load the model now, and change the options as its metadata says."""
    with budget.limited(options.memory_limit or None):
        model = read()
        source = model.source()
    apply_model_config(options, {entry.key: entry.value for entry in source.skeleton.metadata_props})
    check_options(options)
    return lambda: model
