"""The words for why a table declines a node."""

REASONS = {
    "operator": "{operator} is not implemented",
    "version": "{operator} is not implemented in its opset-{version} form",
    "types": "{op_type} is not implemented for {type}",
    "constants": "its input {name!r} is not a constant",
    "max_outputs": "only the first {limit} of {op_type}'s outputs are implemented",
    "attribute": "its attribute {name!r} is not implemented",
    "required": "it lacks the attribute {name!r}",
    "inputs": "{op_type} is not implemented for these {count} inputs",
    "max_inputs": "only the first {limit} inputs of {op_type} are implemented",
    "neutral": "its attribute {name!r} is implemented only as {value!r}",
}
"""Templates by kind of reason. Each may also use {operator}, which includes the domain, and {op_type}."""
