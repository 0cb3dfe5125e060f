"""From bytes to a `Source`, and back."""
