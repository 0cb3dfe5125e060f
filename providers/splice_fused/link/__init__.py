"""From a recipe to programs: send it through lower, fuse, layout and generate, and join what they make."""
