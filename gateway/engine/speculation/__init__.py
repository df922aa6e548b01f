"""Decides how many drafted tokens a pass checks."""
