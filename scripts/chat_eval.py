"""`nanochat eval --suite chat`, under the name that users of karpathy/nanochat type."""

import sys

from nanochat.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:], "--suite", "chat"])
