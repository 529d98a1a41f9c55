"""The book as a static site, built by Sphinx from the pages' stored outputs."""
