"""The book as files: its pages and their search, and its recipes as they are copied."""
