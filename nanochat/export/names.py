"""The names are shared with the import."""

from nanochat.published.names import transformers_name as transformers_name
