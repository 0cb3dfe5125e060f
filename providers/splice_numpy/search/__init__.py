"""What the operators that generate text are made of.

A row is one sequence under way. With `beams` rows for each prompt, those of prompt `i` start at row `i * beams`.
"""
