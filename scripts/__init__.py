"""Launchers only: each runs one verb of `nanochat`."""
