"""Putting settings together: arguments beat the environment, which beats the file."""

import os
from collections.abc import Mapping
from typing import Any

import attrs

from ffscan._errors import ConfigError
from ffscan._io.credentials import PASSWORD_VARIABLE
from ffscan._service.config import Config, scanners_of
from ffscan._service.config_file import ConfigFile
from ffscan._service.url import URL_VARIABLE, has_password, require_url

_COMMAND_SETTINGS = "event_loop", "log_format", "metrics_host", "metrics_port"
_TENANT_SETTINGS = "namespace", "instance_tag"


def load_config(path: str | os.PathLike[str], **overrides: Any) -> Config:
    """The `Config` in a TOML file, as `ffscan run --config` reads it.

    `FFSCAN_URL` and `FFSCAN_PASSWORD` beat the file. The keys that only the command uses
    (`event_loop`, `log_format`, `metrics_host` and `metrics_port`) have no effect here.

    Loading runs code: it imports the modules that the file names. So that they can lie beside
    the file, a file that lists scanners has its folder added to the end of `sys.path`.

    Args:
        path: A file of at most 256 KiB, with at most 100 scanners.
        **overrides: Arguments of `Config`, which beat the environment and the file. None counts
            as not given. `namespace` and `instance_tag` are taken too, and replace those of
            each FlowFabric scanner.

    Raises:
        ConfigError: If the file cannot be read, a key or a value is wrong, or nothing gives a
            URL. A mistake in one key is named with its line.
    """
    return assemble(path, overrides)[0]


def assemble(
    path: str | os.PathLike[str] | None, arguments: Mapping[str, Any]
) -> tuple[Config, dict[str, Any]]:
    """The config, and the settings that are only for the command."""
    given = {name: value for name, value in arguments.items() if value is not None}
    if url := os.environ.get(URL_VARIABLE):
        given.setdefault("url", url)
    if not _has_password(given) and os.environ.get(PASSWORD_VARIABLE):
        given["password"] = os.environ[PASSWORD_VARIABLE]
    if path is None:
        return _combine({}, given)
    file = ConfigFile(path)
    from_file = file.settings()
    try:
        return _combine(from_file, given)
    except ConfigError as error:
        # An error about one argument begins with that argument's name.
        key = str(error).partition(" ")[0]
        if key in from_file and key not in given:
            raise file.wrong_value(key, error) from None
        raise


def _combine(
    from_file: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[Config, dict[str, Any]]:
    from_file, given = dict(from_file), dict(given)
    if _has_password(given):
        from_file.pop("password_file", None)  # In a `Config`, it would beat that password.
    defaults = _take(from_file, _TENANT_SETTINGS)
    forced = _take(given, _TENANT_SETTINGS)
    settings = from_file | given
    extras = _take(settings, _COMMAND_SETTINGS)
    cfg = Config(require_url(settings.pop("url", None)), **settings)
    if defaults or forced:
        cfg = attrs.evolve(cfg, scanners=_for_tenant(cfg, defaults, forced))
    return cfg, extras


def _has_password(settings: Mapping[str, Any]) -> bool:
    """Whether they give a password, by itself or in their URL."""
    return "password" in settings or has_password(settings.get("url"))


def _take(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Remove these names from `settings`, and return them with their values."""
    return {name: settings.pop(name) for name in names if name in settings}


def _for_tenant(cfg: Config, defaults: dict[str, Any], forced: dict[str, Any]) -> list[Any]:
    """The scanners, with the tenant filter given to each that takes one.

    A scanner's own setting beats `defaults`, and `forced` beats both.
    """
    scanners = scanners_of(cfg)
    if not any(hasattr(each, "for_tenant") for each in scanners):
        raise ConfigError(
            "namespace and instance_tag filter FlowFabric's scanners, and none runs; drop them"
        )
    return [
        each.for_tenant(defaults, forced) if hasattr(each, "for_tenant") else each
        for each in scanners
    ]
