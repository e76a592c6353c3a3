"""From files to batches: the corpus, packing, and rows addressed by step."""
