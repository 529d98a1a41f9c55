"""The rules. Each reads a machine's facts and yields findings about one part of it."""
