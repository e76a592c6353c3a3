"""What a workspace holds: one HTML page about it, and a preview of its data."""
