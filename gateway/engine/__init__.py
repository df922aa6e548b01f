"""Turns a runner into a server: batching, scheduling and the prefix cache."""
