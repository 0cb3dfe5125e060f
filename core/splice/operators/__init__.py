"""What an operator means, said once for all providers."""
