"""From raw text to a chat reply. The interface is the command line: see `nanochat --help`."""
