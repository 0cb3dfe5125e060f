"""All that is checked or found out before work starts: columns, the output's schema, and the size of a part."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from splice.batch.features import InputReader, text_type
from splice.batch.inputs import Cut, File, Part, read_parts
from splice.batch.scorer import Recipe, Scorer, naming_rows
from splice.batch.tensors import column_type
from splice.errors import InvalidArgument
from splice.runtime.ports import Port, no_such_input
from splice.session import InferenceSession
from splice.system.wording import listed, shape_text, suggestion
from splice.tables.names import Choice, chosen, named, plain

# A part ends at the first of these. It is what a kill can lose, and what is in memory at once.
PART_BYTES, PART_SECONDS, PART_ROWS = 32 << 20, 30, 8192
_SAMPLE, _COPIES = 4, 3
_MAP_KEYS = {"seq(map(int64,tensor(float)))": pa.int64(), "seq(map(string,tensor(float)))": pa.string()}


def choices_for(session: InferenceSession, given: Mapping[str, Choice]) -> dict[str, Choice]:
    """The columns for each input: those that the user gave, or the one of its name."""
    inputs = session._open().engine.inputs
    if not inputs:
        raise InvalidArgument("The model has no inputs, so it cannot score rows.")
    if unknown := [name for name in given if name not in inputs]:
        raise no_such_input(unknown[0], inputs)
    choices = {name: given.get(name, name) for name in inputs}
    return {name: choice if isinstance(choice, str) else list(choice) for name, choice in choices.items()}


def survey(
    session: InferenceSession,
    files: Sequence[File],
    choices: Mapping[str, Choice],
    keep: Sequence[str],
    batch_size: int,
) -> tuple[Recipe, Cut]:
    """Check the files against the model, and try a few rows, to learn how to score and how to cut them."""
    inputs, outputs = session._open().engine.inputs, session._open().engine.outputs
    if clashes := [port.name for port in outputs if port.name in keep]:
        raise InvalidArgument(
            f"The kept column {clashes[0]!r} has the name of an output. Rename it, or do not keep it."
        )
    columns = {name: chosen(choice, files[0].schema.names) for name, choice in choices.items()}
    kept = _kept_fields(files, keep)
    for file in files:
        for name, wanted in columns.items():
            _check_columns(file, inputs[name], choices[name], wanted)

    fixed = _fixed_batch(inputs)
    recipe, cut = Recipe(columns, keep, fixed or batch_size, bool(fixed)), Cut(_SAMPLE, _SAMPLE, 0)
    first = next((file for file in files if file.rows), None)
    if first is None:
        kinds = [_type(port, port.dtype, len(port.shape or [1]) - 1) for port in outputs]
        return replace(recipe, schema=_schema(kept, outputs, kinds)), cut
    sample = next(read_parts(first, 0, min(first.rows, _SAMPLE), needed_columns(recipe), cut))
    with naming_rows(sample):
        axes, ranks, kinds = _try_out(Scorer(session, recipe), session, recipe, sample)
    recipe = replace(recipe, axes=axes, ranks=ranks, schema=_schema(kept, outputs, kinds))
    return recipe, _cut(Scorer(session, recipe), sample, recipe.batch_size)


def needed_columns(recipe: Recipe) -> list[str]:
    return list(dict.fromkeys([*chain.from_iterable(recipe.columns.values()), *recipe.keep]))


def _check_columns(file: File, port: Port, choice: Choice, wanted: Sequence[str]) -> None:
    """Raise unless the file has the columns that the choice means in the first file, and they suit the input."""
    advice = f"Name the column for input {port.name!r} with --column {port.name}=COLUMN, or several as A,B,C."
    fields = [_field(file, name, advice) for name in wanted]
    if more := set(map(plain, chosen(choice, file.schema.names))) - set(map(plain, wanted)):
        raise InvalidArgument(
            f"{file.path}: {choice!r} also matches {listed(sorted(more))}, which the first file lacks. Name each."
        )
    fields = [field.with_type(text_type(port)) if file.cells_of(field.name) else field for field in fields]
    try:
        InputReader(fields, port, warn=lambda warning: None)
    except InvalidArgument as error:
        raise InvalidArgument(f"{file.path}: {error}") from None


def _field(file: File, name: str, advice: str) -> pa.Field:
    names = file.schema.names
    found = named(name, names)
    if not names:
        raise InvalidArgument(f"{file.path} is empty, so it has no column {name!r}. Check the path.")
    if len(found) != 1:
        raise InvalidArgument(
            f"{file.path} has {'more than one' if found else 'no'} column {name!r}.{suggestion(name, names)} "
            f"Its columns are {listed(names, 20)}. {advice}"
        )
    return file.schema.field(found[0])


def _kept_fields(files: Sequence[File], keep: Sequence[str]) -> list[pa.Field]:
    schema = pa.schema([])
    for file in files:
        own = pa.schema([_roomy(_field(file, name, "Correct --keep.")).with_name(name) for name in keep])
        try:
            schema = pa.unify_schemas([schema, own], promote_options="permissive")
        except pa.ArrowException as error:
            raise InvalidArgument(
                f"{file.path}: a kept column's type differs between the files: {error}. Convert it."
            ) from None
    try:
        pq.ParquetWriter(pa.BufferOutputStream(), schema).close()
    except pa.ArrowException as error:
        raise InvalidArgument(f"Parquet cannot hold a kept column: {str(error).rstrip('.')}. Do not keep it.") from None
    return list(schema)


def _roomy(field: pa.Field) -> pa.Field:
    """The field, with room in its dictionary for the values of several row groups."""
    kind = field.type
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return field.with_type(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    return field


def _fixed_batch(inputs: Mapping[str, Port]) -> int:
    """The batch size that the model fixes, or 0 if it takes any number of rows."""
    firsts = {name: port.shape[0] if port.shape else None for name, port in inputs.items() if port.shape != ()}
    sizes = {size for size in firsts.values() if isinstance(size, int)}
    if len(sizes) > 1 or 0 in sizes:
        raise InvalidArgument(f"Each input's first axis must count the rows, and the model fixes them as {firsts}.")
    return max(sizes, default=0 if firsts else 1)


def _try_out(
    scorer: Scorer, session: InferenceSession, recipe: Recipe, sample: Part
) -> tuple[list[int | None], list[int | None], list[pa.DataType]]:
    """For each output: the axis that counts rows, its rank, and its column's type.

    Declared shapes are often wrong, so this runs one row, and then some copies of it.
    """
    tensors, row = scorer.read(sample), np.zeros(1, np.int64)
    one, many = scorer.run(tensors, row), None
    if not recipe.fixed:
        feeds = {name: x.repeat(_COPIES, 0) if x.ndim else x for name, x in scorer.feeds(tensors, row).items()}
        try:
            many = session.run(None, feeds)
        except InvalidArgument as error:
            if recipe.batch_size > 1:
                raise InvalidArgument(f"The model takes one row at a time. Use --batch-size 1. {error}") from None
    axes, kinds = list[int | None](), []
    firsts = {1, *(port.shape[0] for port in session._open().engine.inputs.values() if port.shape and port.shape[0])}
    for i, (port, output) in enumerate(zip(session._open().engine.outputs, one, strict=True)):
        if not isinstance(output, np.ndarray):
            axes.append(0)
            kinds.append(_type(port, None, 0))
            continue
        shape = output.shape
        if many is None:
            by_chance = recipe.batch_size == 1 and port.shape and port.shape[0] not in firsts  # As a count of boxes.
            axis = 0 if shape[:1] == (recipe.batch_size,) and not by_chance else None
        else:
            grown = [
                (*shape[:a], _COPIES * size, *shape[a + 1 :]) if size == 1 else None for a, size in enumerate(shape)
            ]
            axis = grown.index(many[i].shape) if many[i].shape in grown else None
        if axis is None and recipe.batch_size > 1:
            raise InvalidArgument(
                f"The output {port.name!r}, of shape {shape_text(shape)}, has no axis that counts the rows. "
                + ("Export the model with an open batch size." if recipe.fixed else "Use --batch-size 1.")
            )
        axes.append(axis)
        kinds.append(_type(port, output.dtype, len(shape) if axis is None else len(shape) - 1))
    return axes, [getattr(output, "ndim", None) for output in one], kinds


def _type(port: Port, dtype: np.dtype[Any] | None, rank: int) -> pa.DataType:
    """The type of an output's column, in which a row has `rank` axes."""
    if port.type in _MAP_KEYS:
        return pa.map_(_MAP_KEYS[port.type], pa.float32())
    if dtype is None or dtype.kind == "c":
        raise InvalidArgument(f"The output {port.name!r} is a {port.type}, which cannot be a column. Remove it.")
    return column_type(dtype, rank)


def _schema(kept: Sequence[pa.Field], outputs: Sequence[Port], kinds: Sequence[pa.DataType]) -> pa.Schema:
    return pa.schema([*kept, *(pa.field(port.name, kind) for port, kind in zip(outputs, kinds, strict=True))])


def _cut(scorer: Scorer, sample: Part, batch_size: int) -> Cut:
    """How to cut parts, judged by scoring the sample.

    Results and time are taken to grow with the input's bytes, so that longer rows make shorter parts.
    """
    start, given = time.perf_counter(), max(sample.table.nbytes, 1)
    made = sum(table.nbytes for table in scorer.score(sample))
    size = given * min(PART_BYTES / (given + made), PART_SECONDS / (time.perf_counter() - start))
    rows = min(int(size / given * len(sample.table)), PART_ROWS)
    # Small steps, since the rows to come may be far longer.
    return Cut(batch_size * max(min(rows // 16, 512) // batch_size, 1), PART_ROWS, size)
