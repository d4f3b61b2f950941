"""Asking a server whether it can run the function and the scripts by which the scanners write.

The probes write nothing. They read the server's own words, since these errors share the code ERR.
"""

from ffscan._errors import ConfigError, NodeError, ServerError
from ffscan._flowfabric.layout import CONFIG_KEY
from ffscan._io.client import Client

FUNCTION = "ff_expire_suspension"
"""FlowFabric's own function for timing out a suspension."""

TESTED_LIBRARIES = (b"34",)
"""What `ff_version` says in each library that ffscan's script is tested against."""

_EMPTY_SCRIPT = b"#!lua flags=no-writes\nreturn 1"
"""The scripts that write begin with such a line, which is a syntax error before Redis 7.0."""


def lacks_function(reply: object) -> bool:
    """Whether a reply to FCALL says that the server has not loaded that function."""
    return _says(reply, "Function not found")


def lacks_fcall(reply: object) -> bool:
    """Whether a reply to FCALL says that the server has no such command."""
    return _says(reply, "unknown command")


async def probe_function(client: Client, key: bytes) -> object:
    """Return what the node that holds `key` replies to a call of `FUNCTION` that cannot run."""
    # The server looks the name up before it objects to the key count.
    replies = await client.batch([("FCALL", FUNCTION, -1)], key=key, repeatable=True)
    return replies.values[0]


async def needs_function(client: Client, key: bytes) -> bool:
    """Whether the node that holds `key` has a `FUNCTION` that ffscan's script may not match."""
    probes = [("FCALL", FUNCTION, -1), ("FCALL", "ff_version", 0)]
    function, version = (await client.batch(probes, key=key, repeatable=True)).values
    if lacks_function(function) or lacks_fcall(function):
        return False
    for reply in function, version:
        if isinstance(reply, NodeError):
            raise reply
    return version not in TESTED_LIBRARIES


async def require_scripts(client: Client, *, scanner: str, purpose: str, alternative: str) -> None:
    """Raise `ConfigError` if the server cannot compile ffscan's scripts.

    Any other trouble is left for the partitions to report, since it may go away.
    """
    replies = await client.batch([("EVAL", _EMPTY_SCRIPT, 0)], key=CONFIG_KEY, repeatable=True)
    if _says(replies.values[0], "Error compiling script"):
        raise ConfigError(
            f"{scanner} needs Redis 7.0 or later, or Valkey, to {purpose}, and "
            f"{client.node_for(CONFIG_KEY)} cannot run its script; "
            f"upgrade the server, or {alternative}"
        )


def _says(reply: object, words: str) -> bool:
    return isinstance(reply, ServerError) and words in reply.words
