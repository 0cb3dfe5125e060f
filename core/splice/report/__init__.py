"""What a user is told about a plan and its runs: the explanation, its page, and the trace."""
