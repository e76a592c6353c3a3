"""Text to token ids and back, and the layout of a conversation in tokens."""
