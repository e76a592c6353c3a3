"""`nanochat pack`: turn the corpus into rows of tokens."""

from nanochat.data.pack_corpus import PackSettings, pack


def main(settings: PackSettings) -> None:
    if packed := pack(settings):
        rows, tokens, kept = packed["rows"], packed["tokens"], packed["kept_tokens"]
        print(
            f"{rows['train']:,} training and {rows['val']:,} validation rows of {settings.max_seq_len} tokens. "
            f"They hold {kept:,} of the text's {tokens:,} tokens ({kept / tokens:.0%})."
        )
