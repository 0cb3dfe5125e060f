"""The lock around this provider's late imports."""

import splice

importing = splice.ForkSafeLock(delays_forks=True)  # A child would wait for ever for an import under way.
