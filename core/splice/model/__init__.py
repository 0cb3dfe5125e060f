"""From a file to a prepared graph: load, check, infer and fold."""
