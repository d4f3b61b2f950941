"""Putting settings together: arguments beat the environment, which beats the file."""

import os
import re
from collections.abc import Mapping
from typing import Any

import attrs

from ffscan._errors import ConfigError
from ffscan._flowfabric.tenancy import Tenancy
from ffscan._io.credentials import PASSWORD_VARIABLE
from ffscan._service.config import Config
from ffscan._service.config_file import read_file

URL_VARIABLE = "FFSCAN_URL"
_OF_THE_COMMAND = "log_format", "metrics_host", "metrics_port"
_OF_THE_TENANT = "namespace", "instance_tag"


def load_config(path: str | os.PathLike[str], **overrides: Any) -> Config:
    """The `Config` in a TOML file, as `ffscan run --config` reads it.

    `overrides` are `Config`'s arguments, `namespace` or `instance_tag`. They beat `FFSCAN_URL`
    and `FFSCAN_PASSWORD`, which beat the file. Loading imports the modules that the file names.
    """
    return assemble(path, overrides)[0]


def assemble(
    path: str | os.PathLike[str] | None, arguments: Mapping[str, Any]
) -> tuple[Config, dict[str, Any]]:
    """The config, and the settings that are only for the command."""
    filed = {} if path is None else read_file(path)
    given = {name: value for name, value in arguments.items() if value is not None}
    if url := os.environ.get(URL_VARIABLE):
        given.setdefault("url", url)
    if "password" in given or re.search(r"://[^@]*:[^@]+@|[?&]password=", str(given.get("url"))):
        filed.pop("password_file", None)
    elif password := os.environ.get(PASSWORD_VARIABLE):
        filed.pop("password_file", None)
        given["password"] = password
    defaults, forced = _take(filed, _OF_THE_TENANT), _take(given, _OF_THE_TENANT)
    settings = filed | given
    extras = _take(settings, _OF_THE_COMMAND)
    cfg = Config(require_url(settings.pop("url", None)), **settings)
    if defaults or forced:
        cfg = attrs.evolve(cfg, scanners=_for_tenant(cfg, defaults, forced))
    return cfg, extras


def require_url(url: str | None) -> str:
    if not url:
        raise ConfigError(f"no URL; give one such as redis://localhost:6379, or set {URL_VARIABLE}")
    return url


def _take(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: settings.pop(name) for name in names if name in settings}


def _for_tenant(cfg: Config, defaults: dict[str, Any], forced: dict[str, Any]) -> list[Any]:
    def narrowed(scanner: Tenancy) -> Tenancy:
        unset = {name: value for name, value in defaults.items() if not getattr(scanner, name)}
        return attrs.evolve(scanner, **(unset | forced))

    scanners = cfg._scanners()
    if not any(isinstance(each, Tenancy) for each in scanners):
        raise ConfigError(
            "namespace and instance_tag filter FlowFabric's scanners, and none runs; drop them"
        )
    return [narrowed(each) if isinstance(each, Tenancy) else each for each in scanners]
