"""Seeded training scripts for `torchbook audit`, each healthy and with one planted bug."""
