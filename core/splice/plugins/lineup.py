"""The providers of one session, started and in order of priority."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from splice.contract import HOST, Device, ProviderSpec
from splice.errors import InvalidArgument, UnknownProvider
from splice.options import Request
from splice.options.restriction import Restriction
from splice.ort.terms import providers as ort_providers
from splice.plugins.catalogue import Catalogue
from splice.plugins.registry import Registry
from splice.plugins.start import resolve, start
from splice.runtime.members import Member
from splice.system.wording import listed, suggestion


class Lineup(NamedTuple):
    members: Sequence[Member]
    named: Mapping[str, Mapping[str, Any]]
    """The providers' options, under the names by which they were asked for."""
    folder: Member | None
    """The provider that folds constants: the fallback, if that computes on the host."""
    started: Sequence[Member]
    """The members, and the fallback if it had to be started apart from them."""
    left_out: Sequence[str] = ()
    """The default providers that the user's list leaves out, if it does not name the fallback either."""

    def close(self) -> None:
        for member in self.started:
            member.close()


class _Chosen(NamedTuple):
    spec: ProviderSpec
    options: dict[str, Any]
    asked: Mapping[str, Any]
    """The options of the request alone."""
    restriction: Mapping[str, Any]
    """That of the plugins file."""


Restrictions = Mapping[str, Mapping[str, Any]]
"""The arguments of `restrict_provider`, by the name that it was given."""


def line_up(
    registry: Registry, requests: Sequence[Request], allow_fallback: bool, restrictions: Restrictions | None = None
) -> Lineup:
    """Start a provider for each request, or those of the plugins file if there is none, and then the fallback."""
    named = None
    if any(ort_providers.is_ort_name(name) for name, _ in requests):
        requests, named = ort_providers.translate(requests, Catalogue(registry), allow_fallback)
        allow_fallback = False  # The translation ends with the CPU's providers.
    chosen = _choose(registry, requests, allow_fallback)
    started: list[Member] = []
    try:
        for each in chosen:
            started.append(start(each.spec, each.options))
        members = _named_apart(list(map(partial(_restricted, restrictions or {}), started, chosen)))
        _check_devices(restrictions or {}, members)
        # A graph is folded alike whichever providers run it, so a line-up without the fallback starts it for that.
        specs = [each.spec for each in chosen]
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
        named = {member.name: each.asked for member, each in zip(members, chosen, strict=True)}
    return Lineup(
        members,
        named,
        folder if folder.device == HOST else None,
        started,
        _left_out(registry, requests) if allow_fallback else (),
    )


def check_restricted_names(registry: Registry, requests: Sequence[Request], restrictions: Restrictions) -> None:
    """Raise if a restriction is for a provider that does not exist."""
    given = set(map(_name_of, requests))
    for name in restrictions:
        provider = name if name in given else name.partition("@")[0]
        if provider not in given and registry.is_enabled(provider):
            try:
                registry.find(provider)
            except UnknownProvider:
                known = sorted({*given, *(each.name for each in registry.listings() if each.spec)})
                raise UnknownProvider(
                    f"restrict_provider names {provider!r}, and there is no such provider."
                    f"{suggestion(provider, known)} Use one of {listed(known)}."
                ) from None


def _name_of(request: Request) -> str:
    return request[0].name if isinstance(request[0], ProviderSpec) else request[0]


def _choose(registry: Registry, requests: Sequence[Request], allow_fallback: bool) -> list[_Chosen]:
    fallback = registry.config.fallback
    requests = requests or [(name, {}) for name in registry.config.order if allow_fallback or name != fallback]
    chosen = [each for request in requests for each in _tables_for(registry, request)]
    if allow_fallback and registry.is_enabled(fallback) and all(each.spec.name != fallback for each in chosen):
        chosen += _tables_for(registry, (fallback, {}))
    return chosen


def _tables_for(registry: Registry, request: Request) -> list[_Chosen]:
    """One for each of the plugins file's tables that the request means.

    That is all of that name, unless it sets an option in which they differ: then those that agree, or else the first.
    """
    (spec, options), asked = resolve(registry, request), request[1]
    first = registry.config.entries.get(request[0]) if isinstance(request[0], str) else None
    if first is None:
        return [_Chosen(spec, options, asked, {})]
    tables = [first, *first.twins]
    telling = [key for key in asked if any(each.options.get(key) != first.options.get(key) for each in first.twins)]
    meant = [each for each in tables if all(each.options.get(key) == asked[key] for key in telling)] or [first]
    return [_Chosen(spec, {**each.options, **asked}, asked, each.restriction) for each in meant]


def _left_out(registry: Registry, requests: Sequence[Request]) -> list[str]:
    config, given = registry.config, set(map(_name_of, requests))
    if not given or config.fallback in given or not registry.is_enabled(config.fallback):
        return []
    return [name for name in config.on_cpu if name not in (*given, config.fallback) and registry.is_enabled(name)]


def _restricted(restrictions: Restrictions, member: Member, chosen: _Chosen) -> Member:
    general, own = (restrictions.get(name, {}) for name in (member.name, f"{member.name}@{member.device.name}"))
    return replace(member, restriction=Restriction(**{**chosen.restriction, **general, **own}))


def _check_devices(restrictions: Restrictions, members: Sequence[Member]) -> None:
    for name in restrictions:
        provider, _, device = name.partition("@")
        devices = [member.device.name for member in members if member.base_name == provider]
        if device and devices and device not in devices:
            raise InvalidArgument(f"restrict_provider names {name!r}, but {provider!r} is on {listed(devices)}.")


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
