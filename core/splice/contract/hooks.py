"""All the hooks. A plugin implements one by decorating a function of the same name with `splice.hookimpl`."""

from collections.abc import Iterable, Sequence

import pluggy

from splice.contract import Claimant, Partition, ProviderSpec, Subgraph

hookspec = pluggy.HookspecMarker("splice")
hookimpl = pluggy.HookimplMarker("splice")
"""Marks a plugin's function as one of the hooks: `splice_providers` or `splice_partition`."""


@hookspec
def splice_providers() -> Iterable[ProviderSpec]:
    """The providers that this plugin offers."""
    raise NotImplementedError


@hookspec(firstresult=True)
def splice_partition(graph: Subgraph, claims: Sequence[Claimant]) -> Sequence[Partition] | None:
    """Split `graph` between the providers, which `claims` lists in order of priority.

    Return partitions of whole claims in an order in which they can run, leaving out only the nodes that
    no provider claimed; or None to leave the work to the next partitioner.
    """
    raise NotImplementedError
