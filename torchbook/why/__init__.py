"""From a pasted error to its cause and its fix. Nothing here imports torch."""

from torchbook.why.answers import Answer, explain

__all__ = ["Answer", "explain"]
