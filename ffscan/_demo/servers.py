"""Throwaway servers and clusters on loopback, driven by plain blocking redis-py clients."""

import collections
import contextlib
import itertools
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import hiredis
import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from ffscan._errors import Error

HOST = "127.0.0.1"
SLOTS = 16384

Command = tuple[Any, ...]
T = TypeVar("T")

# Leads a server's process group. Its input ends when we close it or die, even by kill -9.
_JANITOR = 'trap "" HUP; read _; rm -rf "$0"; kill -KILL 0'
_PORTS = random.SystemRandom()


def wait_until(condition: Callable[[], T | None], what: str = "", *, timeout: float = 30) -> T:
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Error(f"waited {timeout:g} s in vain for {what or condition}")
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A free TCP port that no other caller gets meanwhile, even while nothing listens on it.

    The UDP port of the same number serves as the lock between processes. The range lies below
    the ports that the system hands to outgoing connections.
    """
    for _ in range(1000):
        address = HOST, _PORTS.randrange(12000, 32000)
        with socket.socket(type=socket.SOCK_DGRAM) as lock:
            try:
                lock.bind(address)
                with socket.socket() as probe:
                    probe.bind(address)
            except OSError:
                continue
            yield address[1]
            return
    raise Error(f"found no free port on {HOST}; check that this user may listen there")


def slot_of(key: str | bytes) -> int:
    return key_slot(key.encode() if isinstance(key, str) else key)


class Server:
    """One server process with a folder of its own. Both last for the `with` block."""

    def __init__(
        self, program: Path, *args: object, clustered: bool = False, password: str | None = None
    ) -> None:
        self.program, self.args = program, list(args)
        self.clustered, self.password = clustered, password

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.port = stack.enter_context(reserved_port())
            self.bus_port = stack.enter_context(reserved_port())
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ffscan-")))
            janitor = ["/bin/sh", "-c", _JANITOR, str(self.folder)]
            self._janitor = stack.enter_context(
                subprocess.Popen(janitor, stdin=subprocess.PIPE, process_group=0)
            )
            self.client: Any = stack.enter_context(self.connect())
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.kill()

    def __repr__(self) -> str:
        return f"<Server {self.address}>"

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def url(self) -> str:
        """Without the password."""
        return f"redis://{self.address}"

    def connect(self, **options: Any) -> redis.Redis:
        """A new client that speaks RESP2 and never sends a command twice."""
        options = {"password": self.password, "socket_timeout": 30, **options}
        return redis.Redis(HOST, self.port, protocol=2, retry=Retry(NoBackoff(), 0), **options)

    def start(self) -> None:
        """Start the process, and wait until it answers."""
        args = ["--bind", HOST, "--port", self.port, "--save", "", "--dir", self.folder]
        if self.clustered:
            args += ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
        if self.password:
            args += ["--requirepass", self.password, "--masterauth", self.password]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [self.program, *map(str, args + self.args)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._janitor.pid,
            )
        try:
            wait_until(self._answers, f"{self.program} to start")
            self.id: str = self.call("CLUSTER", "MYID").decode() if self.clustered else ""
        except BaseException:
            self.kill()
            raise

    def kill(self) -> None:
        """End the process at once, without saving."""
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def call(self, *command: object) -> Any:
        """The server's own reply to one command, one word per argument."""
        return self.send([command])[0]

    def send(self, commands: Iterable[Command]) -> list[Any]:
        """The server's own replies to any number of commands. The first error is raised."""
        replies: list[Any] = []
        rest, pool = iter(commands), self.client.connection_pool
        connection = pool.get_connection()
        try:
            while batch := list(itertools.islice(rest, 2000)):
                connection.send_packed_command([b"".join(map(hiredis.pack_command, batch))])
                replies += [connection.read_response() for _ in batch]
        except BaseException:
            connection.disconnect()
            raise
        finally:
            pool.release(connection)
        return replies

    def nodes(self) -> list[list[str]]:
        """The fields of each line of CLUSTER NODES, this node's own line first."""
        lines = [line.split() for line in self.call("CLUSTER", "NODES").decode().splitlines()]
        return sorted(lines, key=lambda fields: "myself" not in fields[2])

    def _answers(self) -> bool:
        if self.process.poll() is not None:
            log = (self.folder / "log").read_text(errors="replace")
            raise Error(f"{self.program} stopped as it started: {' '.join(log.split())[-400:]}")
        try:
            info = self.client.info()
        except redis.ConnectionError:
            return False
        return not info["loading"]


S = TypeVar("S", bound=Server)


class Cluster(Generic[S]):
    """Running servers, started with `clustered=True`, joined as primaries with equal shares."""

    def __init__(self, servers: Sequence[S]) -> None:
        self.servers = list(servers)
        self.owners: list[S] = []
        """The primary of each slot."""
        for number, server in enumerate(servers, 1):
            first, end = len(self.owners), SLOTS * number // len(servers)
            server.call("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            server.call("CLUSTER", "SET-CONFIG-EPOCH", number)
            self.owners += [server] * (end - first)
        for one, other in itertools.combinations(servers, 2):
            one.call("CLUSTER", "MEET", HOST, other.port, other.bus_port)

    @property
    def url(self) -> str:
        return self.servers[0].url

    def is_ready(self) -> bool:
        """Whether every node serves. A new primary holds back for two seconds."""
        return all(b"cluster_state:ok" in each.call("CLUSTER", "INFO") for each in self.servers)

    def owner(self, key: str | bytes) -> S:
        return self.owners[slot_of(key)]

    def send(self, commands: Iterable[Command]) -> list[Any]:
        """Like `Server.send`, for commands whose first argument is their key."""
        route, shares = [], collections.defaultdict[S, list[Command]](list)
        for command in commands:
            route.append(owner := self.owner(command[1]))
            shares[owner].append(command)
        replies = {owner: iter(owner.send(share)) for owner, share in shares.items()}
        return [next(replies[owner]) for owner in route]

    def move_slot(self, slot: int, target: S) -> None:
        """Hand a slot and its keys to another primary, as a reshard does."""
        self.open_migration(slot, target)
        self.move_keys(slot, self.owners[slot], target)
        self.assign(slot, target)

    def open_migration(self, slot: int, target: S) -> None:
        source = self.owners[slot]
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)

    def move_keys(self, slot: int, source: S, target: S, limit: int = 2**31) -> list[bytes]:
        """Move up to `limit` keys of an open slot, and return them."""
        keys: list[bytes] = source.call("CLUSTER", "GETKEYSINSLOT", slot, limit)
        auth = ("AUTH", target.password) if target.password else ()
        migrate = ("MIGRATE", HOST, target.port, "", 0, 30_000, *auth, "KEYS")
        source.send((*migrate, *keys[i : i + 1000]) for i in range(0, len(keys), 1000))
        return keys

    def assign(self, slot: int, target: S) -> None:
        """Close a migration whose keys have all moved."""
        for server in dict.fromkeys([target, self.owners[slot], *self._listeners()]):
            server.call("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        self.owners[slot] = target

    def _listeners(self) -> list[S]:
        """The nodes to tell of a slot's new owner."""
        return self.servers
