"""The providers of one session, started and in order of priority."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from splice.contract import HOST, Device, ProviderSpec
from splice.errors import InvalidArgument
from splice.options import Request
from splice.ort.terms import providers as ort_providers
from splice.plugins.catalogue import Catalogue
from splice.plugins.registry import Registry
from splice.plugins.start import resolve, start
from splice.runtime.members import Member


class Lineup(NamedTuple):
    members: Sequence[Member]
    named: Mapping[str, Mapping[str, Any]]
    """The providers' options, under the names by which they were asked for."""
    folder: Member | None
    """The provider that folds constants: the fallback, if that computes on the host."""
    started: Sequence[Member]
    """The members, and the fallback if it had to be started apart from them."""

    def close(self) -> None:
        for member in self.started:
            member.close()


def line_up(registry: Registry, requests: Sequence[Request], allow_fallback: bool) -> Lineup:
    """Start a provider for each request, or those of the plugins file if there is none, and then the fallback."""
    named = None
    if any(ort_providers.is_ort_name(name) for name, _ in requests):
        requests, named = ort_providers.translate(requests, Catalogue(registry), allow_fallback)
        allow_fallback = False  # The translation ends with the CPU's providers.
    chosen = _choose(registry, requests, allow_fallback)
    started: list[Member] = []
    try:
        for spec, options in chosen:
            started.append(start(spec, options))
        members = _named_apart(started)
        # A graph is folded alike whichever providers run it, so a line-up without the fallback starts it for that.
        specs = [spec for spec, _ in chosen]
        fallback, fallback_options = registry.for_part("fallback")
        if fallback in specs:
            folder = members[specs.index(fallback)]
        else:
            folder = start(fallback, fallback_options)
            started.append(folder)
    except BaseException:
        for member in started:
            member.close()
        raise
    if named is None:
        named = {member.name: requests[i][1] if i < len(requests) else {} for i, member in enumerate(members)}
    return Lineup(members, named, folder if folder.device == HOST else None, started)


def _choose(
    registry: Registry, requests: Sequence[Request], allow_fallback: bool
) -> list[tuple[ProviderSpec, dict[str, Any]]]:
    fallback = registry.config.fallback
    requests = requests or [(name, {}) for name in registry.config.order if allow_fallback or name != fallback]
    chosen = [resolve(registry, request) for request in requests]
    if allow_fallback and registry.is_enabled(fallback) and all(spec.name != fallback for spec, _ in chosen):
        chosen.append(resolve(registry, (fallback, {})))
    return chosen


def _named_apart(members: Sequence[Member]) -> list[Member]:
    """The members under names of their own: a provider that is listed again gets its device's name too."""
    renamed = []
    seen: dict[str, list[Device]] = {}
    for member in members:
        devices = seen.setdefault(member.name, [])
        if member.device in devices:
            raise InvalidArgument(f"Provider {member.name!r} is listed twice. List it once for each device.")
        renamed.append(replace(member, name=f"{member.name}@{member.device.name}") if devices else member)
        devices.append(member.device)
    return renamed
