"""What is done to a partition's calls before they are wired together. compiler.py has the order."""
