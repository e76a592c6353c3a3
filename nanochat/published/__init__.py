"""Reading a model that was published for transformers. None of its code is ever run."""
