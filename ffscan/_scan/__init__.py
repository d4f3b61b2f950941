"""The scan driver: it carries the requests of `ffscan.state` to the servers and back."""
