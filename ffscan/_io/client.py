"""The client that users, scanners and scans share, and how one is opened and closed."""

import contextlib
import copy
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, Unpack

import attrs

from ffscan._awaiting import must_be_awaited
from ffscan._errors import ConfigError, ServerError
from ffscan._io import guard
from ffscan._io.batch import Batch, Reading, Replies, in_transaction
from ffscan._io.connection import Command, Transport, pack
from ffscan._io.credentials import Access
from ffscan._io.discovery import Discovery
from ffscan._io.endpoint import Endpoint, parse_endpoint
from ffscan._io.faults import is_passing
from ffscan._io.guard import to_bytes
from ffscan._io.nodes import Nodes
from ffscan._io.replies import parse_list
from ffscan._io.router import Router
from ffscan._io.scripts import Scripts, note_repeatable, own_error
from ffscan._io.sentinel import open_sentinels
from ffscan._io.sockets import SOCKETS
from ffscan._tasks import require_trio, shielded_background
from ffscan._text import log, printable
from ffscan.state._replies import has_errors, raise_first_error, transaction_outcome

T = TypeVar("T")

PATIENCE = 30.0
"""Seconds to wait out a fault. A failover at the default node timeout takes about 20."""

_NO_KEY = b""
"""What a command without a key is routed by, so that all of them go to the owner of slot 0."""


class ClientParts(NamedTuple):
    """What a client is made of. The scan driver and the jobs reach single nodes through these."""

    nodes: Nodes
    discovery: Discovery
    router: Router
    replicas: Nodes
    """For replicas, which neither a survey nor the sentinels need to have named."""
    transport: Transport
    patience: float
    carry: "Callable[[Callable[[Client], Awaitable[Any]]], Awaitable[Any]] | None" = None
    """If the client is for another event loop, what runs work on Trio with Trio's client."""


class Client:
    """A standalone server or a whole cluster. Get one from `connect` or a scanner's context.

    Any number of tasks may use it at once. Their commands share one connection to each node, and
    replies are RESP2 values, with strings as bytes. A command is sent again only if it cannot have
    run. Cancelling a call withdraws the commands that are not sent yet; the others still run.

    Every method that sends raises `ConfigError`, before anything is sent, for a command that is
    malformed or would block or change the connection, and `Error` once the client is closed.
    """

    def __init__(self, parts: ClientParts) -> None:
        self.parts = parts
        """For ffscan's own use. What is in it may change in any release."""
        self._router = parts.router
        self._scripts = Scripts(parts.router, cluster=parts.nodes.cluster)
        self._warned_of_one_node: set[bytes] = set()

    @property
    def is_cluster(self) -> bool:
        """Whether this is a cluster, and not a standalone server or a proxy."""
        return self.parts.nodes.cluster

    def node_for(self, key: bytes | str) -> str:
        """The address to which commands for `key` go at present. It asks no server."""
        return self._router.address(to_bytes(key))

    @must_be_awaited
    async def execute(
        self, *command: bytes | str | int | float, key: bytes | str | None = None
    ) -> Any:
        """Send one command and return its reply.

        Do not loop over a cursor with it. After a failover, a restart or a move of the key's slot,
        HSCAN, SSCAN and ZSCAN accept the old cursor and skip members, with no error. Use
        `ffscan.scan_members` for those, and `ffscan.scan` for SCAN.

        Args:
            command: Its words, as in `execute("HGET", key, field)`.
            key: Send it to the owner of this key, in place of the owner of its own first key.
                On a cluster, a command with neither is answered by one node.

        Raises:
            ServerError: The command failed. See its `may_have_run`.
        """
        commands = [command]
        send = self._router.send_to_slot
        if key is None and len(command) > 1 and guard.are_ordinary(commands):
            replies = await send(Batch([to_bytes(command[1])], pack(commands)))
        else:
            guard.check(command)
            route = self._route(command) if key is None else to_bytes(key)
            replies = await self._scripts.run_once([route], commands, send)
        return raise_first_error(replies.values)[0]

    @must_be_awaited
    async def pipeline(
        self, commands: Iterable[Command], *, raise_on_error: bool = True
    ) -> list[Any]:
        """Send commands for any keys, and return their replies in the same order.

        It is no transaction: when one command fails, the others still run. Commands for one key
        run in their order, unless a node turns one away for the moment and accepts a later one.
        If a node's connection is lost, the commands for it that were not sent yet fail too.

        Args:
            commands: Each is a sequence of words. With no commands, the result is empty.
            raise_on_error: If false, an error stands in the list in its command's place.

        Raises:
            ServerError: The first error, after all commands have had their turn. Its `key` and
                `position` say which command failed, and so does its message.
        """
        commands = list(commands)
        send = self._router.send_anywhere
        keys = guard.ordinary_keys(commands)
        if keys is not None:
            replies = await send(Batch(keys, pack(commands)))
        else:
            for command in commands:
                guard.check(command)
            keys = [self._route(command) for command in commands]
            replies = await self._scripts.run_once(keys, commands, send)
        values = replies.values
        if has_errors(values):
            for position, value in enumerate(values):
                if isinstance(value, ServerError):
                    values[position] = _placed(value, guard.first_key(commands[position]), position)
                    if raise_on_error:
                        raise _naming_its_place(values[position])
        return values

    @must_be_awaited
    async def batch(
        self,
        commands: Iterable[Command],
        *,
        key: bytes | str,
        atomic: bool = False,
        clock: bool = False,
        repeatable: bool = False,
    ) -> Replies:
        """Send commands that all belong to one slot, in one round trip. Errors are values.

        Args:
            commands: Each is a sequence of words.
            key: Any key of that slot.
            atomic: Run them in one transaction.
            clock: Read the node's clock just before them, for `Replies.now_ms`.
            repeatable: The scripts among them are safe to run twice, so they need no transaction
                of their own.

        Raises:
            ServerError: With `atomic`, the transaction as a whole was refused or got no reply.
                A server that denies MULTI runs the commands one by one, so see `may_have_run`.
        """
        commands = list(commands)
        route = to_bytes(key)
        ordinary = guard.are_ordinary(commands)
        if not ordinary:
            for command in commands:
                guard.check(command)
        if atomic:
            return await self._transact(commands, route, clock=clock)
        keys = [route] * len(commands)
        if not ordinary and not repeatable:
            send = functools.partial(self._router.send_to_slot, clock=clock)
            return await self._scripts.run_once(keys, commands, send)
        replies = await self._router.send_to_slot(Batch(keys, pack(commands)), clock=clock)
        if not ordinary and has_errors(replies.values):
            for command, value in zip(commands, replies.values, strict=True):
                if guard.is_script(command):
                    note_repeatable(value)
        return replies

    @must_be_awaited
    async def eval(
        self, script: bytes | str, keys: Sequence[bytes | str] = (), args: Command = ()
    ) -> Any:
        """Run a Lua script and return its result. No error of its own makes it run twice.

        Args:
            script: Its source.
            keys: Its KEYS, all of one slot. With none, it runs on one node of a cluster.
            args: Its ARGV.

        Raises:
            ServerError: The script failed or was refused. See its `may_have_run`.
        """
        return raise_first_error(await self.eval_many(script, [(keys, args)]))[0]

    @must_be_awaited
    async def eval_many(
        self,
        script: bytes | str,
        calls: Iterable[tuple[Sequence[bytes | str], Command]],
        *,
        repeatable: bool = False,
    ) -> list[Any]:
        """Run a Lua script once for each call, and return the results. Errors are values.

        Args:
            script: Its source.
            calls: Pairs of keys and args, as for `eval`. Different calls may use different slots.
            repeatable: The script is safe to run twice. It is then called by its digest and without
                a transaction, which is several times cheaper.
        """
        routes: list[bytes] = []
        tails: list[Command] = []
        for keys, args in calls:
            if isinstance(keys, (bytes, str)) or isinstance(args, (bytes, str)):
                raise ConfigError("keys and args must be lists, even of one item")
            routes.append(to_bytes(keys[0]) if keys else _NO_KEY)
            tails.append((len(keys), *keys, *args))
        pack([("EVAL", script)])  # Refuses a script that is neither bytes nor UTF-8 text.
        if repeatable:
            return await self._scripts.eval_repeatable(to_bytes(script), routes, tails)
        return await self._scripts.eval_once(to_bytes(script), routes, tails)

    async def _transact(self, commands: list[Command], key: bytes, *, clock: bool) -> Replies:
        reading = Reading(len(commands) + 2, _read_atomic_batch)
        batch = Batch([key], [in_transaction(*pack(commands))], {0: reading})
        replies = await self._router.send_to_slot(batch, clock=clock)
        values = replies.values = parse_list(replies.values[0], len(commands), replies.node)
        if has_errors(values):
            for position, value in enumerate(values):
                if isinstance(value, ServerError) and guard.is_script(commands[position]):
                    values[position] = own_error(value, key)
        return replies

    def _route(self, command: Command) -> bytes:
        """The key that decides where a command goes."""
        key = guard.first_key(command)
        if key is not None:
            return key
        if self.is_cluster:
            self._mind_one_node(guard.name_of(command))
        return _NO_KEY

    def _mind_one_node(self, name: bytes) -> None:
        """Refuse a command without a key, or warn of it, if it matters that one node answers."""
        if name in guard.WHOLE_KEYSPACE:
            raise ConfigError(
                f"{name.decode()} would answer for one node of the cluster; "
                "use ffscan.scan, or pass key= to execute to choose the node"
            )
        if name not in guard.SAME_ON_EVERY_NODE and name not in self._warned_of_one_node:
            self._warned_of_one_node.add(name)
            log.warning(
                "%s has no key, so it goes to one node of the cluster (%s) and not to all; "
                "pass key= to execute to choose the node",
                printable(name),
                self.node_for(_NO_KEY),
            )


def check_client(client: object) -> None:
    """Raise `ConfigError` for anything that is no client, and `Error` for an inherited one."""
    if not isinstance(client, Client):
        raise ConfigError("client must come from ffscan.connect or from a scanner's context")
    client.parts.nodes.owner.require()


async def with_trio(client: Client, work: Callable[[Client], Awaitable[T]]) -> T:
    """Return `await work(client)` for work that needs Trio, on whichever loop `client` is for."""
    check_client(client)
    carry = client.parts.carry
    return await (carry(work) if carry else work(client))


@contextlib.asynccontextmanager
async def connect(url: str, **access: Unpack[Access]) -> AsyncIterator[Client]:
    """Connect to the standalone server or the cluster behind `url`.

    The client works until the block has ended, so clean-up code in it can send commands after a
    cancellation, inside a shielded cancel scope. Leaving the block closes every socket and frees
    every thread, also while a server hangs.

    Args:
        url: Such as `redis://host:6379`. One node of a cluster is enough.
        access: Any of `password`, `password_file`, `credential_provider` and `address_map`.

    Raises:
        ConfigError: The URL or an option is wrong.
        NodeError: No server answers. This takes a few seconds at most for each address.
        AccessError: The server turns these credentials away.
    """
    require_trio()
    async with open_client(parse_endpoint(url, **access), PATIENCE) as client:
        yield client


@contextlib.asynccontextmanager
async def open_client(
    endpoint: Endpoint,
    patience: float,
    transport: Transport = SOCKETS,
    *,
    like: Client | None = None,
) -> AsyncIterator[Client]:
    """Like `connect`. The client waits out a passing fault for `patience` seconds.

    `like` is a client of the same deployment, which saves finding out what that is.
    """
    direct = transport
    async with contextlib.AsyncExitStack() as stack:
        replicas = stack.enter_context(contextlib.closing(Nodes(endpoint, direct)))
        if sentinels := await stack.enter_async_context(open_sentinels(endpoint, direct)):
            transport = sentinels.connection
        nodes = stack.enter_context(contextlib.closing(Nodes(endpoint, transport)))
        discovery = Discovery(nodes, sentinels)
        await (discovery.start_like(like.parts.discovery) if like else discovery.start())
        nursery = await stack.enter_async_context(shielded_background())
        with contextlib.closing(
            Router(endpoint, transport, discovery, nursery, patience)
        ) as router:
            yield Client(ClientParts(nodes, discovery, router, replicas, direct, patience))


@contextlib.asynccontextmanager
async def in_database(client: Client, db: int) -> AsyncIterator[Client]:
    """A client for another database of the same deployment, or `client` itself for its own.

    `Primaries.keys_by_db` tells which databases hold keys.

    Raises:
        AccessError: A primary has no such database, or denies it to this user.
    """
    parts = client.parts
    if db == parts.nodes.endpoint.db:
        yield client
        return
    endpoint = attrs.evolve(parts.nodes.endpoint, db=db, names_db=True)
    async with open_client(endpoint, parts.patience, parts.transport, like=client) as other:
        yield other


def _read_atomic_batch(replies: Sequence[Any], _node: str) -> Any:
    """From the replies to MULTI, the commands and EXEC: the results, or the whole batch's error."""
    to_multi = replies[0]
    is_refused = isinstance(to_multi, ServerError) and to_multi.words
    if is_refused and not all(map(is_passing, replies[:-1])):
        return own_error(to_multi, _NO_KEY)  # The server has gone on to run them one by one.
    return transaction_outcome(replies)


def _placed(error: ServerError, key: bytes | None, position: int) -> ServerError:
    """A copy that knows its command. One failure of a link is the error of many commands."""
    placed = copy.copy(error)
    placed.key = key
    placed.position = position
    return placed


def _naming_its_place(error: ServerError) -> ServerError:
    place = f"the pipeline's command at position {error.position}"
    if error.key is not None:
        place += f", for the key {printable(error.key[:200])}"
    error.args = (f"{error} ({place})",)
    return error
