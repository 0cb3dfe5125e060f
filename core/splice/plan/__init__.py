"""From a prepared graph to a plan: place the nodes, and compile the partitions."""
