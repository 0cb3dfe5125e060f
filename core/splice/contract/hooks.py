"""All the hooks. A plugin implements one by decorating a function of the same name with `splice.hookimpl`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import pluggy

from splice.contract import Claimant, Partition, ProviderSpec, Subgraph

if TYPE_CHECKING:
    from onnx_ir import Model

hookspec = pluggy.HookspecMarker("splice")
hookimpl = pluggy.HookimplMarker("splice")
"""Marks a plugin's function as one of the hooks: `splice_providers`, `splice_rewrite` or `splice_partition`."""


@hookspec
def splice_providers() -> Iterable[ProviderSpec]:
    """The providers that this plugin offers."""
    raise NotImplementedError


@hookspec
def splice_rewrite(model: Model) -> None:
    """Change a session's copy of the model in place, before anything else sees it. Its inputs and outputs must stay.

    A plugin is asked if one of its providers is in the session's line-up, or `SessionOptions.rewriters` lists it.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def splice_partition(graph: Subgraph, claims: Sequence[Claimant]) -> Sequence[Partition] | None:
    """Split `graph` between the providers, which `claims` lists in order of priority.

    Return partitions of whole claims in an order in which they can run, leaving out only the nodes that
    no provider claimed; or None to leave the work to the next partitioner.
    """
    raise NotImplementedError
