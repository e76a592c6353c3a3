"""`--remote URL`: a copy, off the machine, of all that a workspace cannot remake cheaply."""
