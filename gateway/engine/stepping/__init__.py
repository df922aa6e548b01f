"""Runs plugins for a `Generator`, which schedules for itself."""
