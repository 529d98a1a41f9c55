"""Running a page: its parameters, its kernel, and the result as HTML."""
