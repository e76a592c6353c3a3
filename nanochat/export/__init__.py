"""Models in and out: from other projects, and to transformers and llama.cpp."""
