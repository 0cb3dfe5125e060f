"""From a prepared graph to a flat list of steps: place nodes, compile partitions, run."""
