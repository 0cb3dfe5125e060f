"""Find plugins, and start the providers that a session asks for."""
