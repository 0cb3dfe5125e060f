"""The Python that a program calls: for sizes, for tables, and to finish a result.

Each is a frozen dataclass of plain values that can be called, so that a program can be stored with it.
"""
