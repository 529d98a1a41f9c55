"""Start a program as `python` would, and follow it into its imports and its child processes."""
