"""Bind a schedule to addresses, and run it on the thread pool."""
