"""Scan a Redis or Valkey cluster without missing a key, and run partitioned background scanners."""

import lazy_loader

# The names are in __init__.pyi. Each loads on first use, so that `import ffscan.state` loads
# neither Trio nor redis-py.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
