"""Checking a machine before paying for a run on it."""
