"""One session's plugins: the built-ins of plugins.toml, and installed ones when a name calls for them."""

from __future__ import annotations

import importlib
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import pluggy

from splice import hookspecs
from splice.contract import API_VERSION, Claimant, Partition, ProviderSpec, Subgraph
from splice.errors import PluginError, UnknownProvider
from splice.wording import listed, suggestion

FALLBACK = "numpy"
CONFIG_VERSION = 1


@dataclass(frozen=True)
class Listing:
    """A provider, or a plugin that is broken."""

    name: str
    origin: str
    spec: ProviderSpec | None
    problem: str = ""


class Registry:
    def __init__(self) -> None:
        config = _config()
        self.default_order: list[str] = config["order"]
        self._manager = pluggy.PluginManager("splice")
        self._manager.add_hookspecs(hookspecs)
        self._partitioner = importlib.import_module(config["partitioner"])
        self._manager.register(self._partitioner)
        self._listings: list[Listing] = []
        self._discovered = False
        for entry in config["provider"]:
            self._add(entry["name"], "built in", partial(importlib.import_module, entry["module"]))

    def listings(self) -> Sequence[Listing]:
        if not self._discovered:
            self._discovered = True
            for point in metadata.entry_points(group="splice"):
                self._add(
                    point.name, f"{point.dist.name} {point.dist.version}" if point.dist else point.value, point.load
                )
        return self._listings

    def find(self, name: str) -> ProviderSpec:
        listings = self._listings if any(each.name == name for each in self._listings) else self.listings()
        matches = [listing for listing in listings if listing.name == name]
        for listing in matches:
            if listing.spec:
                return listing.spec
        if matches:
            raise PluginError(f"Provider {name!r} ({matches[0].origin}) is unavailable: {matches[0].problem}")
        known = [listing.name for listing in listings if listing.spec]
        raise UnknownProvider(f"There is no provider {name!r}.{suggestion(name, known)} Use one of {listed(known)}.")

    def partition(self, graph: Subgraph, claims: Sequence[Claimant]) -> Sequence[Partition]:
        # Only the named partitioner is asked: installing a plugin changes no session that did not ask for it.
        partitions = self._hook_of(self._partitioner, "splice_partition")(graph=graph, claims=claims)
        if partitions is None:
            raise PluginError("The partitioner returned no partitions.")
        return list(partitions)

    def _hook_of(self, plugin: object, name: str) -> pluggy.HookCaller:
        return self._manager.subset_hook_caller(name, self._manager.get_plugins() - {plugin})

    def _add(self, name: str, origin: str, load: Callable[[], object]) -> None:
        try:
            plugin = load()
            if self._manager.is_registered(plugin):
                return
            self._manager.register(plugin, f"{origin}: {name}")
            offered = [spec for specs in self._hook_of(plugin, "splice_providers")() for spec in specs]
            for spec in offered:
                taken = any(listing.spec and listing.name == spec.name for listing in self._listings)
                problem = "Another provider has this name." if taken else spec_problem(spec)
                self._listings.append(Listing(spec.name, origin, None if problem else spec, problem))
        except Exception as error:  # A stranger's import may raise anything, and must not break the others.
            self._listings.append(Listing(name, origin, None, f"{type(error).__name__}: {error}"))


def spec_problem(spec: ProviderSpec) -> str:
    if spec.api != API_VERSION:
        return f"It was written for contract version {spec.api}, and this Splice has {API_VERSION}. Upgrade the older."
    return ""


def _config() -> dict[str, Any]:
    package = Path(__file__).parents[1]
    path = package / "plugins.toml"
    if not path.exists():  # In a checkout the file is at the root; building a wheel moves it.
        path = package.parents[1] / "plugins.toml"
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PluginError(f"{path} cannot be read: {error}. Correct it, or install Splice again.") from None
    if config.get("version") != CONFIG_VERSION:
        raise PluginError(f"{path} has version {config.get('version')}, and this Splice reads {CONFIG_VERSION}.")
    return config
