"""The JIT provider: machine code generated for this CPU, one native call per partition."""

import splice


def _create(*, target: str | None = None, guard_pages: bool = False) -> splice.Provider:
    from splice_fused.provider import FusedProvider

    return FusedProvider(target, guard_pages)


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [splice.ProviderSpec("fused", splice.API_VERSION, _create, reentrant=True)]
