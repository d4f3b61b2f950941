"""Telling a cluster from a standalone server or a proxy. A shard must never pass for the whole."""

from typing import NamedTuple

from ffscan._errors import AccessError, ConfigError, NodeError, ServerError
from ffscan._io.nodes import Nodes
from ffscan._text import log
from ffscan.state._node_replies import info_field
from ffscan.state._replies import MalformedReplyError, expect
from ffscan.state._surveys import most_telling


class Greeting(NamedTuple):
    """What is behind a seed."""

    seed: str
    listing: bytes | None = None
    """Its reply to CLUSTER NODES, or None if it is to be used as one server."""
    is_proxy: bool = False


async def greet(nodes: Nodes) -> Greeting:
    """Find out what is behind the first seed that answers."""
    errors = []
    for seed in nodes.endpoint.seeds:
        try:
            return await _introduce(nodes, seed)
        except NodeError as error:
            errors.append(error)
    raise most_telling(errors)


async def _introduce(nodes: Nodes, seed: str) -> Greeting:
    (listing,) = await nodes.ask(seed, ("CLUSTER", "NODES"))
    if isinstance(listing, bytes):
        return Greeting(seed, listing)
    if isinstance(listing, NodeError) and listing.code != "NOPERM":
        raise listing

    disabled = isinstance(listing, ServerError) and "cluster support disabled" in listing.words
    (info,) = await nodes.ask(seed, ("INFO",))
    # HELLO needs no permission. Should even that be hidden, a shard still redirects these keys.
    probes = [("EXISTS", key) for key in ("a", "b", "c")]
    hello = None
    if not (disabled and isinstance(info, bytes)):  # A command's first use costs a server 25 KB.
        (hello,) = await nodes.ask(seed, ("HELLO", 2))
    said = _fields(hello, seed) if isinstance(hello, list) else {}
    info = info if isinstance(info, bytes) else b""
    mode = (
        expect(said.get(b"mode", b""), bytes, seed).decode("latin-1")
        or info_field(info, b"redis_mode")
        or info_field(info, b"server_mode")
    )
    if not mode and not disabled:
        answers = await nodes.ask(seed, *probes)
        if any(isinstance(answer, NodeError) for answer in answers):
            mode = "cluster"
    if mode == "sentinel":
        raise ConfigError(
            f"{seed} is a Sentinel; name the service that it watches, as in "
            f"{'rediss' if nodes.endpoint.tls else 'redis'}+sentinel://{seed}/mymaster"
        )
    if isinstance(listing, AccessError) and mode != "standalone":
        raise listing
    if mode == "cluster" and not disabled:
        raise AccessError(
            f"{seed} is one node of a cluster but refuses CLUSTER NODES, so the rest cannot be "
            "found; allow that command (+cluster|nodes)",
            node=seed,
        )
    is_proxy = not disabled and not isinstance(listing, AccessError)
    if is_proxy:
        log.warning(
            "%s has no CLUSTER command, so it is taken for a proxy and used as one server: "
            "a scan's guarantee is the proxy's",
            seed,
        )
    if said.get(b"role") == b"replica" or info_field(info, b"role") == "slave":
        log.warning("%s is a replica, and may lack keys that its primary has", seed)
    if len(nodes.endpoint.seeds) > 1:
        log.warning("%s is no cluster, so the URL's other addresses are not used", seed)
    return Greeting(seed, is_proxy=is_proxy)


def _fields(hello: list[object], seed: str) -> dict[bytes, object]:
    """A reply to HELLO, in which names and values take turns."""
    if len(hello) % 2:
        raise MalformedReplyError("a name without a value in HELLO", seed)
    names = [expect(name, bytes, seed) for name in hello[::2]]
    return dict(zip(names, hello[1::2], strict=True))
