"""From a `Source` to the graph that providers see. Each pass has a file, and `pipeline` gives their order."""
