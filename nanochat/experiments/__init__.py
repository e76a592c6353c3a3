"""Many small runs: A/B tests and scaling sweeps."""
