"""What to do about a file that is right for some sizes only."""
