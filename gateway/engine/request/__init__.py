"""One request: its state, its search, and the sequences that it feeds."""
