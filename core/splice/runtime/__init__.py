"""A plan and how it runs. Nothing here knows a graph, and of other packages it needs numpy alone."""
