"""From a part's rows to its Parquet file. The same code runs in this process and on a Ray worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from splice.batch.features import InputReader, text_type
from splice.batch.formats.base import BadRow, converted
from splice.batch.inputs import Part
from splice.batch.tensors import Rows, Tensors, to_column
from splice.errors import InvalidArgument
from splice.session import InferenceSession

_ROW_GROUP = 2 << 20  # Bytes of results.


@dataclass(frozen=True)
class Recipe:
    """How a job feeds the model and stores its results."""

    columns: Mapping[str, Sequence[str]]
    """The columns for each input."""
    keep: Sequence[str]
    batch_size: int
    fixed: bool
    """Whether the model takes only batches of that size."""
    axes: Sequence[int | None] = ()
    """For each output, the axis that counts rows. With None, a batch is one row and the output is all its own."""
    ranks: Sequence[int | None] = ()
    """For each output, its number of axes, or None for a list of maps."""
    schema: pa.Schema = None


class Scorer:
    """Runs a session on the rows of parts."""

    def __init__(self, session: InferenceSession, recipe: Recipe) -> None:
        self._session, self._recipe = session, recipe
        self._ports, self._warn = session._open().engine.inputs, session._open().engine.warnings.add

    def score(self, part: Part, advance: Callable[[int], object] = int) -> Iterator[pa.Table]:
        """The part's results, as one table for each row group. `advance` is told the rows of each batch that is done.

        All rows are run at once, and then put in order a row group at a time, which needs little new memory.
        """
        results, size = [list[tuple[Rows, Any]]() for _ in self._recipe.axes], 0
        with naming_rows(part):
            tensors, schema = self.read(part), self._recipe.schema
            kept = [_kept(part, name, schema.field(name).type) for name in self._recipe.keep]
            for rows in self._batches(tensors):
                for found, output in zip(results, self._stacks(tensors, rows), strict=True):
                    found.append((rows, output))
                    size += getattr(output, "nbytes", 0)
                advance(len(rows))
        step = max(len(part.table) * _ROW_GROUP // max(size, 1), 1)
        total = len(part.table)
        return (self._table(kept, total, at, step, results) for at in range(0, total, step))

    def _table(
        self, kept: list[pa.ChunkedArray], total: int, start: int, step: int, results: list[list[tuple[Rows, Any]]]
    ) -> pa.Table:
        """One row group: up to `step` rows from `start`, with the kept columns and then the outputs."""
        recipe, count = self._recipe, min(step, total - start)
        columns = [column.slice(start, count) for column in kept]
        for batches, kind in zip(results, recipe.schema.types[len(columns) :], strict=True):
            if count < total:
                cuts = ((rows, stack, *rows.searchsorted([start, start + count])) for rows, stack in batches)
                batches = [(rows[a:b] - start, stack[a:b]) for rows, stack, a, b in cuts if a < b]
            columns.append(_column(batches, count, kind))
        return pa.Table.from_arrays(columns, schema=recipe.schema)

    def read(self, part: Part) -> dict[str, Tensors]:
        """The part's tensors, by input."""
        tensors = {}
        for name, wanted in self._recipe.columns.items():
            port = self._ports[name]
            fields, columns = zip(*(part.column(each, text_type(port)) for each in wanted), strict=True)
            tensors[name] = InputReader(fields, port, self._warn).read(columns)
        return tensors

    def feeds(self, tensors: Mapping[str, Tensors], rows: Rows) -> dict[str, NDArray[Any]]:
        """The feeds for some rows.

        A batch of fixed size is filled up with copies of its last row, whose results are dropped.
        """
        size, feeds = self._recipe.batch_size if self._recipe.fixed else len(rows), {}
        for name, column in tensors.items():
            stack = column.stack(rows)
            if self._ports[name].shape == ():
                stack = stack[0, ...]
            elif len(rows) < size:
                stack = stack[np.minimum(np.arange(size), len(rows) - 1)]
            feeds[name] = stack
        return feeds

    def run(self, tensors: Mapping[str, Tensors], rows: Rows) -> list[Any]:
        """The outputs for some rows. If the model refuses them, each is run alone, to find the one to blame."""
        try:
            return self._session.run(None, self.feeds(tensors, rows))
        except InvalidArgument as error:
            if len(rows) == 1:
                raise BadRow(rows[0], str(error).rstrip(".")) from None
            for i in range(len(rows)):
                self.run(tensors, rows[i : i + 1])
            raise type(error)(f"{error} Each row runs alone, so lower --batch-size.") from None

    def _batches(self, tensors: Mapping[str, Tensors]) -> Iterator[Rows]:
        """The rows in batches. Those of a batch have equal shapes, and equal values for any input without axes."""
        keys = np.column_stack(
            [
                np.unique(each.values, return_inverse=True)[1] if self._ports[name].shape == () else each.shapes
                for name, each in tensors.items()
            ]
        )
        order, size = np.lexsort(keys.T) if keys.size else np.arange(len(keys)), self._recipe.batch_size
        for group in np.split(order, 1 + np.flatnonzero(np.diff(keys[order], axis=0).any(1))):
            for start in range(0, len(group), size):
                yield group[start : start + size]

    def _stacks(self, tensors: Mapping[str, Tensors], rows: Rows) -> Iterator[Any]:
        """Run the rows, and give each output with one entry per row along its first axis."""
        size = self._recipe.batch_size if self._recipe.fixed else len(rows)
        for i, (output, axis) in enumerate(zip(self.run(tensors, rows), self._recipe.axes, strict=True)):
            if getattr(output, "ndim", None) != self._recipe.ranks[i]:
                raise BadRow(rows[0], "an output has another number of axes than for the first row")
            if axis is None:
                stack = output[None]
            elif axis == 0:
                stack = output
            else:
                stack = np.moveaxis(output, axis, 0)
            if len(stack) != size:
                name = self._session.get_outputs()[i].name
                raise BadRow(rows[0], f"the output {name!r} has {len(stack)} rows for the {size} of its batch")
            yield stack[: len(rows)]


def _kept(part: Part, name: str, kind: pa.DataType) -> pa.ChunkedArray:
    """A kept column, in the type that it has in the output."""
    _, column = part.column(name, kind)
    problem = f"does not fit the {kind} that other files make of this kept column. Give it one type in all files"
    return column if column.type == kind else converted(name, column, lambda some: some.cast(kind), problem)


def _column(batches: list[tuple[Rows, Any]], count: int, kind: pa.DataType) -> pa.Array:
    """One output's results, from its batches, as a column in the rows' order."""
    if pa.types.is_map(kind):
        maps = [each for _, found in batches for each in found]
        keys = pa.array(list(chain.from_iterable(maps)), kind.key_type)
        values = np.fromiter(chain.from_iterable(map(dict.values, maps)), np.float32, len(keys))
        column = pa.MapArray.from_arrays(np.cumsum([0, *map(len, maps)], dtype=np.int32), keys, values)
        return column.take(np.concatenate([rows for rows, _ in batches]).argsort())
    return to_column(batches, count)


@contextmanager
def naming_rows(part: Part) -> Iterator[None]:
    """Turn a BadRow into an error that names the file and the row's number in it."""
    try:
        yield
    except BadRow as bad:
        raise InvalidArgument(f"{part.path}, row {part.position + bad.row} (the first is 0): {bad.problem}.") from None


def write_tables(tables: Iterable[pa.Table], recipe: Recipe, sink: Any) -> None:
    """Write the tables as one Parquet file.

    Results are mostly floats that neither repeat nor compress, so only kept columns get dictionaries.
    """
    kept = list(recipe.keep)
    with pq.ParquetWriter(sink, recipe.schema, use_dictionary=kept, write_statistics=kept) as writer:
        for table in tables:
            writer.write_table(table)
