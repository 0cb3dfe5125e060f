"""Machine code. A routine is a frozen description that can emit itself; sizes are its run-time arguments.

Native code checks nothing but data-dependent indices and divisors. The layout stage vouches for all else.
"""
