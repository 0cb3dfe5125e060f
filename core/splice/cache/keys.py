"""The keys of a session's stored plans: all that a plan depends on, but for the model's external data."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from splice.cache.plain import NotPlain, encoded
from splice.cache.software import release_of, source_digest
from splice.errors import PluginError
from splice.plugins.lineup import Lineup
from splice.plugins.registry import Registry, Rewriter
from splice.runtime.members import Member, blaming
from splice.runtime.settings import Settings
from splice.system.hashing import digest_of_pieces
from splice.version import VERSION

TARGET = "target"
"""The option through which `splice compile --target` reaches a provider."""

_LIBRARIES = ("ml_dtypes", "numpy", "onnx", "onnx_ir", "onnx_shape_inference", "sympy")


class Keys(NamedTuple):
    own: str
    """Where a session like this one stores its plans."""
    portable: Sequence[str]
    """Where `splice compile` may have stored some that serve it, the best first. It stores under the first."""
    saving: frozenset[str]
    """The members that save their kernels."""
    settled: bool
    """Whether the keys cover where each node runs. If not, the graph is placed anew and only kernels are loaded."""


def keys_of(
    model: Any, settings: Settings, lineup: Lineup, registry: Registry, rewriters: Sequence[Rewriter]
) -> Keys | None:
    """None if nothing can be stored. `model` is a plain value that tells the model, and what the options do to it."""
    members = list(lineup.members)
    if lineup.folder and all(member is not lineup.folder for member in members):
        members.append(lineup.folder)
    prints = {member.name: found for member in members if (found := _fingerprints(member))}
    sources = {each.name: source_digest(type(each.provider).__module__) for each in members if each.name in prints}
    prints = {name: found for name, found in prints.items() if sources[name]}
    saving = frozenset(member.name for member in lineup.members if member.name in prints)
    if not saving or (lineup.folder and lineup.folder.name not in prints):
        return None
    partitioner = registry.built_in_partitioner()
    software = [
        VERSION,
        source_digest("splice"),
        source_digest(partitioner) if partitioner else "",
        sys.version_info[:2],
        *(each.module and source_digest(each.module) for each in rewriters),
    ]
    if None in software:
        return None
    common = [model, software, list(map(release_of, _LIBRARIES)), settings.optimization_level]
    common += [[member.name for member in lineup.members], lineup.folder and lineup.folder.name]
    common += [[each.name for each in rewriters], list(map(_traits, lineup.members))]
    known = [member for member in members if member.name in prints]
    providers = [[each.name, each.device.name, registry.version_of(each.name), sources[each.name]] for each in known]
    running = settings.threads, settings.bind_threads, settings.arena, settings.memory_limit
    options = [dict(sorted(member.options.items())) for member in known]
    base = _hashed([common, providers])
    own = _hashed([base, options, [each[0] for each in prints.values()], running])
    portable = [_hashed([base, list(_without_target(options)), each]) for each in product(*prints.values())]
    return Keys(own, portable, saving, bool(partitioner) and len(saving) == len(lineup.members))


def _traits(member: Member) -> list[Any]:
    """What the core itself heeds in placing nodes, beside the provider's claims."""
    device = member.device
    capacity = None if device.capacity is None else float(device.capacity)
    return [member.static_shapes, member.precision, member.preview, member.restriction, capacity, bool(device.wait)]


def _fingerprints(member: Member) -> Sequence[str]:
    """The provider's fingerprints: none if it saves no kernels, or has options that cannot be written down."""
    provider: Any = member.provider
    if not all(callable(getattr(provider, name, None)) for name in ("fingerprints", "save", "load")):
        return ()
    try:
        encoded(dict(member.options))
    except NotPlain:
        return ()
    with blaming(member.name, "giving its fingerprints"):
        found = provider.fingerprints()
    if not isinstance(found, list | tuple) or not all(isinstance(each, str) for each in found):
        raise PluginError(f"The method fingerprints of provider {member.name!r} must return a list of strings.")
    return found


def _without_target(options: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    return ({name: value for name, value in each.items() if name != TARGET} for each in options)


def _hashed(value: Any) -> str:
    text, blocks = encoded(value)
    return digest_of_pieces([text.encode(), *(block.data for block in blocks)])
