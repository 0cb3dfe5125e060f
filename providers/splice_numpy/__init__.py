"""The reference provider: each operator in plain numpy. It is every other provider's fallback and oracle."""

import splice

_importing = splice.ForkSafeLock(delays_forks=True)  # A child would wait for ever for an import under way.


def _create() -> splice.Provider:
    with _importing:
        from splice_numpy.provider import NumpyProvider

    return NumpyProvider()


@splice.hookimpl
def splice_providers() -> list[splice.ProviderSpec]:
    return [splice.ProviderSpec("numpy", splice.API_VERSION, _create, reentrant=True)]
