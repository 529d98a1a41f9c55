"""What one call of a model writes and a later one reads."""

from .advice import state_finding
from .cells import Snapshot, cells_of
from .latent import latent_state
from .observing import find_state, left_as_found
from .records import State, Variable

__all__ = [
    "Snapshot",
    "State",
    "Variable",
    "cells_of",
    "find_state",
    "latent_state",
    "left_as_found",
    "state_finding",
]
