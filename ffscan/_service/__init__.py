"""Where the parts meet: a `Config`, and running it against whatever its URL leads to."""
