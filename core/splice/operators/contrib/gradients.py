"""The core's own operators, into which it rewrites the training domain's Gradient."""

from __future__ import annotations

from splice.operators.contrib.builder import Builder, Term
from splice.operators.contrib.schema import ALL_FLOATS, INT, STRING, ContribSchema, input_type

DOMAIN = "ai.splice"

_ANY_TYPE = f"{ALL_FLOATS} int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"


def _filled(b: Builder, like: Term, value: int) -> Term:
    return b.op("Expand", b.constant(value, like.dtype), b.op("Shape", like))


def _total(b: Builder, like: Term, *shares: Term | None) -> Term:
    return sum(filter(None, shares), _filled(b, like, 0))


SCHEMAS = [
    ContribSchema(
        "Ones",
        "Ones in the shape and type of `like`: the gradient of a tensor with respect to itself.",
        domain=DOMAIN,
        inputs="like: T",
        outputs="ones: T",
        types={"T": _ANY_TYPE},
        body=lambda b, like: _filled(b, like, 1),
    ),
    ContribSchema(
        "Total",
        "The sum of the shares of a gradient, each in the shape and type of `like`. Without shares, zeros.",
        domain=DOMAIN,
        inputs="like: T, shares*: T",
        outputs="total: T",
        types={"T": _ANY_TYPE},
        body=_total,
    ),
    ContribSchema(
        "Slope",
        "The share of a gradient that passes back through one forward node, from its `output` to its input number "
        "`position`. `gradient` is that of `output`, and `inputs` are all the forward node's. `of` is the forward "
        "operator's name, or `domain.name[n]` for another domain or for an output n other than the first. Any further "
        "attributes are the forward node's, without its defaults. The share has the shape and type of that input: it "
        "is summed over the axes that were broadcast, and is zeros for integers and booleans.",
        domain=DOMAIN,
        inputs="gradient: T, output: T, inputs*: U",
        outputs="share: U",
        types={"T": _ANY_TYPE, "U": _ANY_TYPE},
        attributes={"of": STRING, "position": INT},
        required=["of", "position"],
        any_attributes=True,
        output_type=lambda node: input_type(node, 2 + node.attributes.get_int("position", 0)),
    ),
]
