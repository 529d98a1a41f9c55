"""Run the pages that take a `model` on models that are valid, and unlike their own."""
