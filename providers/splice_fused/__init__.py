"""The JIT provider: machine code generated for this CPU, one native call per partition."""

import splice
from splice_fused.native.imports import importing


def _create(*, target: str | None = None, guard_pages: bool = False, precision: str = "float32") -> splice.Provider:
    with importing:
        from splice_fused.provider import FusedProvider

    return FusedProvider(target, guard_pages, precision)


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [splice.ProviderSpec("fused", splice.API_VERSION, _create, reentrant=True, preview=False)]
