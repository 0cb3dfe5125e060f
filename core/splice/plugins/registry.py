"""One session's plugins. Each is imported only when a name calls for it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any, Literal, NamedTuple

import pluggy

from splice.contract import API_VERSION, PRECISIONS, Claimant, Partition, ProviderSpec, Subgraph
from splice.contract import hooks as hookspecs
from splice.errors import PluginError, SpliceError, UnknownProvider
from splice.plugins.config import BUILT_IN, Config, built_in, load_config
from splice.system.imports import imported
from splice.system.locks import ForkSafeLock
from splice.system.once import once
from splice.system.wording import listed, suggestion
from splice.version import VERSION

_importing = ForkSafeLock(delays_forks=True)


class Rewriter(NamedTuple):
    """A plugin's `splice_rewrite`."""

    plugin: object
    hook: pluggy.HookCaller

    @property
    def module(self) -> str | None:
        """The plugin's name if it is a module. An object may depend on more than its source."""
        return self.plugin.__name__ if isinstance(self.plugin, ModuleType) else None

    @property
    def name(self) -> str:
        return self.module or type(self.plugin).__name__


class Listing(NamedTuple):
    """A provider, a plugin that is broken, or one that has only a partitioner or a rewriter."""

    name: str
    origin: str
    version: str
    spec: ProviderSpec | None = None
    problem: str = ""
    rewriters: Sequence[Rewriter] = ()


class _Plugin(NamedTuple):
    name: str
    origin: str
    version: str
    load: Callable[[], object]


def _import(module: str, origin: str) -> object:
    """Forks wait for a built-in plugin's import alone, since another's may itself wait for any lock or thread."""
    with _importing if origin == BUILT_IN else contextlib.nullcontext():
        return importlib.import_module(module)


class Registry:
    """Finds providers and the partitioner among the plugins that a file lists and those that are installed."""

    def __init__(self, config: Config | None = None, partitioner: object = None) -> None:
        self.config = config or load_config()
        self._partitioner = partitioner or self.config.partitioner
        self._offers: dict[_Plugin, list[Listing]] = {}
        self._configured = {
            name: _Plugin(name, entry.origin, "", partial(_import, entry.module, entry.origin))
            for name, entry in self.config.entries.items()
            if entry.module
        }
        config = self.config
        named = {*config.entries, *config.order, *config.on_cpu, config.fallback, config.training}
        for name in sorted(named - self._configured.keys()):
            if all(plugin.name != name for plugin in self._installed):
                self._first(name, f"{self.config.path} names the provider {name!r}, which does not exist.")

    def is_enabled(self, name: str) -> bool:
        return name not in self.config.entries or self.config.entries[name].enabled

    def options(self, name: str) -> dict[str, Any]:
        """The options that the plugins file gives a provider."""
        return dict(self.config.entries[name].options) if name in self.config.entries else {}

    def listings(self) -> list[Listing]:
        """All that the plugins offer. Of those that share a name, the one that `find` gives comes first."""
        plugins = [*self._configured.values(), *self._installed]
        offers = [(plugin.name != each.name, each) for plugin in plugins for each in self._offered(plugin)]
        listings = []
        taken: dict[str, str] = {}
        for _, each in sorted(offers, key=lambda offer: offer[0]):
            if each.spec and each.name in taken:
                each = each._replace(spec=None, problem=f"Its name is taken by a provider ({taken[each.name]}).")
            elif each.spec or each.name in self._configured:
                taken.setdefault(each.name, each.origin)
            listings.append(each)
        return listings

    def find(self, name: str) -> ProviderSpec:
        if not self.is_enabled(name):
            raise PluginError(f"Provider {name!r} is disabled in {self.config.path}. Set `enabled = true` there.")
        listing = self._first(name, f"There is no provider {name!r}.")
        if listing.spec is None:
            problem = listing.problem or "It has a partitioner or a rewriter, and no provider."
            raise PluginError(f"Provider {name!r} ({listing.origin}) is unavailable: {problem}")
        return listing.spec

    def for_part(self, part: Literal["fallback", "training"]) -> tuple[ProviderSpec, dict[str, Any]]:
        """The provider that folds, or that trains, with its options.

        Unless the plugins file gives the part away it is the built-in one, even if the file disables or replaces that.
        """
        registry = self if part in self.config.own_keys else Registry(built_in())
        name = getattr(registry.config, part)
        return registry.find(name), registry.options(name)

    def opener(self, kind: str) -> ProviderSpec | None:
        """The first provider in the plugins file that opens devices of that kind."""
        specs = (self._first(name, f"There is no provider {name!r}.").spec for name in self.config.listed)
        return next((spec for spec in specs if spec and kind in spec.device_kinds), None)

    def version_of(self, name: str) -> str:
        """The release of the package behind a provider that `find` has given. "" if there is none."""
        found = (each for listings in self._offers.values() for each in listings if each.spec)
        return next((each.version for each in found if each.name == name.partition("@")[0]), "")

    def rewriters(self, chosen: Sequence[object], providers: Iterable[str]) -> list[Rewriter]:
        """Those of the chosen plugins, and then of the plugins behind providers that `find` has given. Each once."""
        plugins = [self._chosen(wanted, "rewriter", "splice_rewrite") for wanted in chosen]
        found = [Rewriter(plugin, _manager(plugin).hook.splice_rewrite) for plugin in plugins]
        listings = [each for listings in self._offers.values() for each in listings if each.spec]
        for name in providers:
            found += next((each.rewriters for each in listings if each.name == name), ())
        return list({id(each.plugin): each for each in found}.values())

    def built_in_partitioner(self) -> str | None:
        """The partitioner's module, if no other has been chosen."""
        return built_in().partitioner if self._partitioner == built_in().partitioner else None

    def partition(self, graph: Subgraph, claims: Sequence[Claimant]) -> Sequence[Partition]:
        # Only the named partitioner is asked: installing a plugin changes no session that did not ask for it.
        try:
            partitions = list(self._partitioners.hook.splice_partition(graph=graph, claims=claims))
        except SpliceError:
            raise
        except Exception as error:
            raise PluginError(f"The partitioner {self._partitioner!r} failed: {_described(error)}") from error
        if not all(isinstance(each, Partition) for each in partitions):
            raise PluginError(f"The partitioner {self._partitioner!r} must return a list of Partition, or None.")
        return partitions

    @once
    def _partitioners(self) -> pluggy.PluginManager:
        """A manager of the chosen partitioner, and behind it the default."""
        default, wanted = _import(built_in().partitioner, BUILT_IN), self._partitioner
        if wanted == built_in().partitioner:
            return _built_in_manager(default)
        manager, plugin = _manager(default), self._chosen(wanted, "partitioner", "splice_partition")
        if not manager.is_registered(plugin):
            manager.register(plugin, "chosen")
        return manager

    def _chosen(self, wanted: object, role: str, hook: str) -> object:
        """The plugin that an option names or is, if it has that hook."""
        plugin = wanted
        try:
            if isinstance(wanted, str):
                named = (each.load for each in self._installed if each.name == wanted)
                plugin = next(named, partial(importlib.import_module, wanted))()
            if getattr(_manager(plugin).hook, hook).get_hookimpls():
                return plugin
            problem = f"it has no function {hook} with @splice.hookimpl"
        except (Exception, SystemExit) as error:
            problem = _described(error)
        hint = suggestion(wanted, {each.name for each in self._installed} - {wanted}) if isinstance(wanted, str) else ""
        raise PluginError(f"The {role} {wanted!r} is unavailable: {problem}.{hint}")

    @once
    def _installed(self) -> list[_Plugin]:
        plugins = [
            _Plugin(p.name, p.dist.name if p.dist else p.value, p.dist.version if p.dist else "", p.load)
            for p in imported("importlib.metadata").entry_points(group="splice")
        ]
        return sorted(plugins, key=lambda plugin: (plugin.name, plugin.origin))

    def _first(self, name: str, complaint: str) -> Listing:
        for listings in self._widening(name):
            if matches := [each for each in listings if each.name == name]:
                return next((each for each in matches if each.spec), matches[0])
        known = list(dict.fromkeys(each.name for each in self.listings() if each.spec))
        raise UnknownProvider(f"{complaint}{suggestion(name, known)} Use one of {listed(known)}.")

    def _widening(self, name: str) -> Iterator[list[Listing]]:
        """The offers of the plugins that bear the name, and only then those of all the others."""
        if name in self._configured:
            yield self._offered(self._configured[name])
        yield [each for plugin in self._installed if plugin.name == name for each in self._offered(plugin)]
        yield self.listings()

    def _offered(self, plugin: _Plugin) -> list[Listing]:
        if plugin not in self._offers:
            self._offers[plugin] = self._load(plugin)
        return self._offers[plugin]

    def _load(self, plugin: _Plugin) -> list[Listing]:
        bare = Listing(plugin.name, plugin.origin, VERSION if plugin.origin == BUILT_IN else plugin.version)
        configured = self._configured.get(plugin.name) is plugin
        if not self.is_enabled(plugin.name):
            return [bare._replace(problem=f"It is disabled in {self.config.path}.")]
        try:
            loaded = plugin.load()
            hooks = (_built_in_manager if plugin.origin == BUILT_IN else _manager)(loaded).hook
            specs = [spec for offered in hooks.splice_providers() for spec in offered]
        except (Exception, SystemExit) as error:  # A stranger's import may raise anything. It must not break others.
            return [bare._replace(problem=_described(error))]
        if not all(isinstance(spec, ProviderSpec) for spec in specs):
            return [bare._replace(problem="Its splice_providers must return a list of ProviderSpec.")]
        if configured and plugin.name not in (names := [spec.name for spec in specs]):
            return [bare._replace(problem=f"Its module offers {listed(names)}.{suggestion(plugin.name, names)}")]
        if hooks.splice_rewrite.get_hookimpls():
            bare = bare._replace(rewriters=[Rewriter(loaded, hooks.splice_rewrite)])
        if not specs and not bare.rewriters and not hooks.splice_partition.get_hookimpls():
            return [bare._replace(problem="It offers nothing. Decorate splice_providers with @splice.hookimpl.")]
        return [
            bare._replace(name=spec.name, spec=None if spec_problem(spec) else spec, problem=spec_problem(spec))
            for spec in specs
            if not configured or spec.name == plugin.name
        ] or [bare]


def _manager(plugin: object) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("splice")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    return manager


_built_in_manager = cache(_manager)  # Never changed, and making one takes longer than loading a small model.


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def spec_problem(spec: ProviderSpec) -> str:
    if spec.api != API_VERSION:
        return f"It was written for contract version {spec.api}, and this Splice has {API_VERSION}. Upgrade the older."
    if spec.precision not in (None, "float32", *PRECISIONS):
        return f"Its precision is {spec.precision!r}. Use one of {listed(PRECISIONS)}, or None."
    return ""
