"""AdamW and Muon, and the sharding that spreads them over ranks."""
