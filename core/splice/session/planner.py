"""The choice between the cache and the compiler."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from splice.cache.keys import keys_of
from splice.cache.loading import Loader, NotLoaded
from splice.cache.plans import State, choice_from, choice_name, request_name, saved_kernels
from splice.cache.shelf import Shelf
from splice.cache.writer import Writer
from splice.contract import Context, Partition
from splice.plugins.lineup import Lineup
from splice.plugins.registry import Registry, Rewriter
from splice.runtime.job import Job
from splice.runtime.plan import Choice, Plan, PlannedPartition, PlanRequest, Warn
from splice.runtime.runner import Services
from splice.runtime.settings import Settings
from splice.runtime.uploads import Uploads
from splice.session.model import Model
from splice.system.garbage import few_collections
from splice.system.imports import imported
from splice.system.locks import ForkSafeLock
from splice.system.log import Log

if TYPE_CHECKING:
    from splice.model.source import Source
    from splice.plan.compiler import ModelCompiler
    from splice.plan.rebuild import Rebuilder
    from splice.prepare.pipeline import Preparer


class Closing:
    """What closing a session takes. It keeps neither the model, nor plans that have been stored."""

    def __init__(self, lineup: Lineup) -> None:
        self._lineup = lineup
        self.writer: Writer | None = None
        self.preparer: Preparer | None = None

    def __call__(self) -> None:
        try:
            if self.writer:
                self.writer.close()
        finally:
            self._lineup.close()
            if self.preparer:
                self.preparer.drop_weights()
            self.writer = None


class Planner:
    """The runtime's `Compiler` in a session. It loads a plan if one is stored, and else loads the compiler.

    `chores` is a list of what the session is to call after its next run.
    """

    def __init__(
        self,
        model: Model,
        settings: Settings,
        lineup: Lineup,
        registry: Registry,
        rewriters: Sequence[Rewriter],
        chores: list[Callable[[], None]],
        log: Log,
    ) -> None:
        self.model, self.settings, self.closing = model, settings, Closing(lineup)
        self._lineup, self._registry, self._log = lineup, registry, log
        self._uploads, self._lock = Uploads(), ForkSafeLock()
        self._rewriters = rewriters
        self._source: Source | None = None
        self._compiler: ModelCompiler | None = None
        self.shelf = self._open_shelf()
        stored = self.shelf and self.shelf.signature()
        self.signature = stored or imported("splice.model.ports").signature_of(self._rewritten())
        if self.shelf:
            self.closing.writer = Writer(self.shelf, self.signature, lineup.members, chores, log)

    def services(self) -> Services:
        return Services(self._lineup.members, self._uploads, self, self._lineup.folder)

    def compiler(self) -> ModelCompiler:
        with self._lock, few_collections():
            if self._compiler is None:
                source, members = self._rewritten(), self._lineup.members
                preparer = imported("splice.prepare.pipeline").Preparer(self.settings, members, self._lineup.folder)
                made = imported("splice.plan.compiler").ModelCompiler
                self.closing.preparer = preparer
                self._compiler = made(source, preparer, members, self._registry.partition, self._log, self._uploads)
            return self._compiler

    def compile(self, request: PlanRequest, warn: Warn) -> Plan:
        shelf, writer = self.shelf, self.closing.writer
        if shelf is None or writer is None or (request.handover and request.handover.to_reference):
            return self.compiler().do(request, Job(self.services(), warn))
        began, changes = time.perf_counter(), _Changes(writer)
        job, state = Job(self.services(), warn, changes.note), shelf.state(request_name(request))
        loader = Loader(self.settings, job, self._log)
        is_whole = state and shelf.keys.settled and all(each is not None for each in saved_kernels(state))
        if state and is_whole and self._has_room(state):
            try:
                plan = loader.plan(state, request, _Rebuilding(self, job))
            except NotLoaded:
                pass
            else:
                self._log(logging.INFO, f"Loaded a stored plan in {time.perf_counter() - began:.2f} s.")
                return changes.of(plan)
        elif state:
            job = job._replace(recall=partial(loader.recall, state, request))
        plan = changes.of(self.compiler().do(request, job))
        changes.note()
        return plan

    def stored_choice(self, request: PlanRequest) -> Choice | None:
        state = self.shelf and self.shelf.state(choice_name(request))
        return choice_from(state) if state else None

    def store_choice(self, request: PlanRequest, choice: Choice) -> None:
        if writer := self.closing.writer:
            writer.note_choice(request, choice)

    def discard(self, plan: Plan) -> None:
        if writer := self.closing.writer:
            writer.discard(plan)

    def _rewritten(self) -> Source:
        if not self._rewriters:
            return self.model.source()
        if self._source is None:
            hooks = [(each.name, each.hook) for each in self._rewriters]
            self._source = imported("splice.prepare.rewrite").rewritten(self.model.source(), hooks)
        return self._source

    def _has_room(self, state: State) -> bool:
        """Whether a stored plan's weights fit beside those of the plans in use, which may be others than then."""
        weights: dict[str, dict[str, int]] = {}
        states = [state]
        for each in states:
            states += each["bodies"].values()
            for device, sizes in each["weights"].items():
                weights.setdefault(device, {}).update(sizes)
        return all(self._uploads.has_room(weights, member.device) for member in self._lineup.members)

    def _open_shelf(self) -> Shelf | None:
        model, root = self.model, self.settings.cache_dir
        if root is None or model.files is None or not model.may_be_stored():
            return None
        keys = keys_of(model.identity(), self.settings, self._lineup, self._registry, self._rewriters)
        return keys and Shelf(root, keys, model.files, self.settings.portable, self._log)


class _Changes:
    """Tells the writer which plan a kernel belongs to, without keeping the plan alive."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._plan: weakref.ref[Plan] | None = None

    def of(self, plan: Plan) -> Plan:
        self._plan = weakref.ref(plan)
        return plan

    def note(self) -> None:
        if self._plan and (plan := self._plan()):
            self._writer.note(plan)


class _Rebuilding:
    """The `Rebuild` of one stored plan."""

    def __init__(self, planner: Planner, job: Job) -> None:
        self._planner, self._job = planner, job
        self._rebuilder: Rebuilder | None = None
        self._lock = ForkSafeLock()

    def __call__(self, request: PlanRequest, planned: PlannedPartition) -> tuple[Partition, Context]:
        with self._lock, few_collections():
            if self._rebuilder is None:
                self._rebuilder = imported("splice.plan.rebuild").Rebuilder(self._planner.compiler(), self._job)
            return self._rebuilder.partition(request, planned)
