"""Machine code in this process: the CPU, the conventions of a call, and the loader. None of it generates code."""
