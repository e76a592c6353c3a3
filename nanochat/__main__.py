"""`python -m nanochat`, which is also how torchrun starts us."""

from nanochat.cli import main

if __name__ == "__main__":
    main()
