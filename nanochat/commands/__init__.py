"""One file a verb: a frozen `Config`, whose fields are the flags, and a `main` that takes it."""
