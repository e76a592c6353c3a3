"""The GPT, and its fast paths, each beside a plain twin."""
