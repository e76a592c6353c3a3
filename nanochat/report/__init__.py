"""One HTML page about a workspace."""
