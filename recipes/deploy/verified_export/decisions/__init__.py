"""Observe where the input reaches Python, trace each way that it can go, and join the traces."""
