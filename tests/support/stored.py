"""Sessions that store their plans, and what tells one that has loaded a plan."""

import numpy as np

import splice
from splice.session.model import Model
from splice.session.opening import open_model


def has_compiled(opened):
    """Whether the session has loaded the compiler."""
    return opened._opened.planner._compiler is not None


def compile_ahead(data, folder, providers, runs, **settings):
    """Do as `splice compile` does, with these feeds."""
    options = splice.SessionOptions(cache_dir=folder, **settings)
    opened = open_model(lambda: Model.read(data, options), options, providers, {}, [], portable=True)
    for feeds in runs:
        opened.engine.run(None, feeds)
    opened.planner.closing.writer.finish()
    opened.planner.closing()


def bits(value):
    """A result in a form that is equal to another's only if every bit is."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()
    return list(map(bits, value)) if isinstance(value, list) else repr(value)
