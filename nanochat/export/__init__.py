"""A model folder for transformers, with its own model code."""
