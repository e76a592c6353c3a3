"""`nanochat tokenizer`, under the name that users of karpathy/nanochat type, and with its split pattern."""

import sys

from nanochat.cli import main

if __name__ == "__main__":
    chosen = any(word.partition("=")[0] == "--split" for word in sys.argv[1:])
    main(["tokenizer", *sys.argv[1:], *([] if chosen else ["--split", "record"])])
