"""Pure functions from the ledger to claims. Each says what proves it, and what it leaves alone."""

from . import checkpoints, data, gradients, leaks, losses, modes, scales, schedules, splits, weights
from .rule import Rule

_FAMILIES = (gradients, weights, schedules, losses, modes, leaks, checkpoints, data, splits, scales)
RULES = [one for family in _FAMILIES for one in vars(family).values() if isinstance(one, Rule)]
