"""The URL setting. Every command needs it, so it lies apart from the code that loads scanners."""

import re

from ffscan._errors import ConfigError

URL_VARIABLE = "FFSCAN_URL"


def require_url(url: str | None) -> str:
    if not url:
        raise ConfigError(f"no URL; give one such as redis://localhost:6379, or set {URL_VARIABLE}")
    return url


def has_password(url: object) -> bool:
    return bool(re.search(r"://[^@]*:[^@]+@|[?&]password=", str(url)))
