"""Find the outputs that can be an input with some rows replaced, in that input's own memory."""

from __future__ import annotations

from collections.abc import Iterator

from splice_fused import primitives as p
from splice_fused.sizes import same_shape


def overwrites(flow: p.Flow) -> Iterator[tuple[int, int, p.Scatter]]:
    """The numbers of an input and an output that the caller shares, and the Scatter that leads from one to the other.

    Nothing else may read the input. A run that is made again, as after a handover, then has the same results.
    """
    if not flow.shared:
        return
    users = flow.users()
    producers = {each.output: each for each in flow.primitives}
    for i, o in flow.shared:
        source, result = flow.inputs[i], flow.outputs[o]
        if source.dtype != result.dtype or not same_shape(source.shape, result.shape):
            continue
        while isinstance(last := producers.get(result), p.Reshape) and last.inputs[0] not in flow.outputs:
            result = last.inputs[0]
        if not isinstance(last, p.Scatter) or last.kind != "none":
            continue
        data = last.inputs[0]
        reader: p.Primitive = last
        while users[data] == [reader] and data not in flow.outputs:
            if data is source:
                yield i, o, last
            if not isinstance(before := producers.get(data), p.Reshape):
                break
            data, reader = before.inputs[0], before
