"""Move a Relu behind the Concat or MaxPool that follows it, where one call serves for several, or has less to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx_ir import Value

import splice
from splice_torch.calls import Call, sole_readers


def delayed(calls: Sequence[Call], outputs: Sequence[Value], ctx: splice.Context) -> list[Call]:
    read_once = sole_readers(calls, outputs)
    relus: dict[object, Call] = {}
    """By their results, if those are read once."""
    result: dict[Call, None] = {}
    for call in calls:
        before = [relus[each] for each in call.inputs if each in relus]
        commutes = call.operator == "Concat" or _is_plain_pool(call, ctx)
        if commutes and before and len(before) == len(call.inputs) and all(r.floats == call.floats for r in before):
            between = Value(name=call.outputs[0].name, type=call.outputs[0].type)
            for relu in before:
                del result[relu]
            result[replace(call, inputs=[relu.inputs[0] for relu in before], outputs=[between])] = None
            call = replace(before[0], inputs=[between], outputs=call.outputs)
        result[call] = None
        if call.operator == "Relu" and not call.on_host and call.outputs[0] in read_once:
            relus[call.outputs[0]] = call
    return list(result)


def _is_plain_pool(call: Call, ctx: splice.Context) -> bool:
    """Whether it is a MaxPool without indices, none of whose windows lies wholly in the padding."""
    if call.operator != "MaxPool" or len(call.outputs) > 1:
        return False
    attributes = ctx.attributes(call.node)
    is_dense = max(attributes.get("dilations") or [1]) == 1
    return is_dense and max(attributes.get("pads") or [0]) < min(attributes["kernel_shape"], default=0)
