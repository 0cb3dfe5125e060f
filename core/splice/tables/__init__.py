"""The header of a table and the names of its columns, for `splice run` and `splice batch`. It needs no pyarrow."""
