"""Checks and benchmarks that are too long, or too particular to a machine, to be tests."""
