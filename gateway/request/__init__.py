"""One request on one model: its limits, the hook calls and the attempt itself."""
