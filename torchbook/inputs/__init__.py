"""What users hand over to a page or a command: a MODEL, DATA or an image."""
