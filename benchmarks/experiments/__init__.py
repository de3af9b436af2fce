"""One short file for each comparison of starts."""
