"""A reply's parts (thinking, tool calls, answer): their state machine, parser and mask."""
