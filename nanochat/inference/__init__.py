"""From a model to text: sampling, the batching engine and the calculator."""
