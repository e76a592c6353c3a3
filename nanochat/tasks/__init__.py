"""Conversations to learn from, one file a task."""
