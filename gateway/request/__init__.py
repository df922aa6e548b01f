"""One request on one model: its context, its limits, the hook calls and the attempt itself."""
