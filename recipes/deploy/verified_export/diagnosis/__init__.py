"""Say why a model cannot be exported, and at which line."""
