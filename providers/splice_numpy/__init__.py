"""The reference provider: each operator in plain numpy. It is every other provider's fallback and oracle."""

import splice
from splice_numpy.imports import importing


def _create() -> splice.Provider:
    with importing:
        from splice_numpy.provider import NumpyProvider

    return NumpyProvider()


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [splice.ProviderSpec("numpy", splice.API_VERSION, _create, reentrant=True, preview=False)]
