"""Exact rewrites of what an exporter lacks or gets wrong. `table.py` lists them all."""

from .applying import Repairs

__all__ = ["Repairs"]
