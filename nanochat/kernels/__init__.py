"""What only makes the model fast. Each kernel has a plain twin, and `choose.py` takes those that agree with theirs."""
