"""`nanochat tokenizer`: learn a vocabulary from the corpus, and report how well it compresses."""

from nanochat.data.train_tokenizer import TokenizerSettings, train_tokenizer
from nanochat.runtime.console import print_table


def main(settings: TokenizerSettings) -> None:
    if measured := train_tokenizer(settings):
        rows = [(name, f"{each.vocab_size:,}", f"{each.bytes_per_token:.2f}") for name, each in measured.items()]
        print_table(("tokenizer", "vocabulary", "bytes a token"), rows)
