"""Real servers for tests, and the faults that can be inflicted on them."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import time
from pathlib import Path

from ffscan._demo import servers
from ffscan._demo.binaries import fetch
from ffscan._demo.servers import HOST, free_port, wait_until

__all__ = ["Cluster", "Server", "everywhere", "fill", "free_port", "now_ms", "wait_until"]

KINDS = {
    "valkey": "valkey-server",
    "redis6": "redis-server=6.2",
    "redis7": "redis-server=7.0",
    "redis72": "redis-server=7.2",
    "redis74": "redis-server=7.4",
    "redis8": "redis-server=8",
}
KIND = os.environ.get("FFSCAN_TEST_SERVER", "valkey")


@functools.cache
def program(kind=KIND):
    name = KINDS[kind].partition("=")[0]
    installed = kind == "valkey" and shutil.which(name)
    return Path(installed) if installed else fetch(KINDS[kind], name)


class Server(servers.Server):
    def __init__(self, stack, *options, kind=KIND):
        self.kind = kind
        usual = ["--repl-diskless-sync-delay", 0]
        if kind != "redis6":
            usual += ["--enable-debug-command", "yes"]
        super().__init__(stack, program(kind), *usual, *options)
        self.start()

    @property
    def primaries(self):
        return [self]

    @property
    def address(self):
        return f"{HOST}:{self.port}"

    @property
    def alive(self):
        return self.process.poll() is None

    def call(self, *command):
        if self.kind == "redis6" and command[:2] == ("CONFIG", "SET"):  # It takes one at a time.
            settings = zip(command[2::2], command[3::2], strict=True)
            return self.pipe(("CONFIG", "SET", *setting) for setting in settings)[-1]
        return super().call(*command)

    def info(self, section, name):
        lines = self.call("INFO", section).decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line).get(name)

    def calls(self, command):
        """How often the server has run a command."""
        stats = self.info("commandstats", f"cmdstat_{command}") or "calls=0"
        return int(stats.split(",")[0].removeprefix("calls="))

    def restart(self):
        """A new process, with a new hash seed, on the same data and address."""
        if self.alive:
            self.call("SAVE")
        self.kill()
        assert self.launch()

    def load_slowly(self, microseconds, source):
        """Take this long over each of the strings of `source`, and answer LOADING meanwhile."""
        settings = {"key-load-delay": microseconds}
        if self.kind == "redis6":  # It answers only after each 2 MB that it has loaded.
            source.call("CONFIG", "SET", "rdbcompression", "no")
            source.pipe(("SETRANGE", key, 10_000, "x") for key in source.call("KEYS", "*"))
        else:
            settings["loading-process-events-interval-bytes"] = 1024
        for name, value in settings.items():
            self.call("CONFIG", "SET", name, value)
            self._command += [f"--{name}", value]

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def reset(self):
        users = [user for user in self.call("ACL", "USERS") if user != b"default"]
        if self.kind != "redis6":
            self.call("FUNCTION", "FLUSH")
        self.pipe([("FLUSHALL",), ("SCRIPT", "FLUSH"), ("CONFIG", "RESETSTAT")])
        self.pipe(
            [("CONFIG", "SET", "maxmemory", 0), *(("ACL", "DELUSER", user) for user in users)]
        )


class Cluster(servers.Cluster):
    def __init__(self, stack, *options, size=3, replicas=False, node_timeout=15_000, kind=KIND):
        options = (
            *("--cluster-enabled", "yes", "--cluster-node-timeout", node_timeout),
            *("--cluster-replica-validity-factor", 0),
            *options,
        )
        self.new_server = lambda: Server(stack, *options, kind=kind)
        super().__init__([self.new_server() for _ in range(size)])
        self.replicas = {}
        spares = [self.introduce() for _ in range(size * replicas)]
        for spare, other in itertools.combinations(spares, 2):
            spare.call("CLUSTER", "MEET", HOST, other.port, other.bus_port)
        for primary, spare in zip(self.primaries, spares, strict=False):
            self.add_replica(primary, spare)
        self.wait_until_ok()
        self.settle()

    @property
    def servers(self):
        return [*self.primaries, *self.replicas.values()]

    def introduce(self):
        spare = self.new_server()
        for other in self.servers:
            spare.call("CLUSTER", "MEET", HOST, other.port, other.bus_port)
        return spare

    def add_replica(self, primary, spare):
        self.replicas[primary] = spare
        wait_until(lambda: spare.call("CLUSTER", "REPLICATE", primary.id), "a replica")

    def settle(self):
        """Wait until all nodes agree on the roles, and the replicas have caught up."""
        alive = [each for each in self.servers if each.alive]
        pairs = [(p, r) for p, r in self.replicas.items() if p.alive and r.alive]

        def agreed(server):
            lines = [line.split() for line in server.call("CLUSTER", "NODES").decode().splitlines()]
            follows = {line[0]: line[3] for line in lines}
            return all(follows.get(r.id) == p.id and follows.get(p.id) == "-" for p, r in pairs)

        def caught_up(primary, replica):
            offset = int(primary.info("replication", "master_repl_offset"))
            linked = replica.info("replication", "master_link_status") == "up"
            online = "online" in (primary.info("replication", "slave0") or "")
            return (
                linked
                and online
                and int(replica.info("replication", "slave_repl_offset")) >= offset
            )

        wait_until(lambda: all(caught_up(*pair) for pair in pairs), "the replicas")
        wait_until(lambda: all(map(agreed, alive)), "the nodes to agree")

    def undo_migration(self, slot, target, meanwhile=lambda: None):
        source = self.owners[slot]
        source.call("CLUSTER", "SETSLOT", slot, "STABLE")
        meanwhile()
        if keys := target.call("CLUSTER", "GETKEYSINSLOT", slot, 1_000_000):
            target.call("MIGRATE", HOST, source.port, "", 0, 10_000, "REPLACE", "KEYS", *keys)
        target.call("CLUSTER", "SETSLOT", slot, "STABLE")

    def move_atomically(self, slots, target):
        """Valkey 9 and Redis 8.4 have this."""
        source, ranges = self.owners[slots[0]], [end for slot in slots for end in (slot, slot)]
        if source.info("server", "valkey_version"):
            source.call("CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", *ranges, "NODE", target.id)
        else:
            target.call("CLUSTER", "MIGRATION", "IMPORT", *ranges)

        def moved(server):
            return any(
                first <= slots[0] <= last and owner[1] == target.port
                for first, last, owner, *_ in server.call("CLUSTER", "SLOTS")
            )

        wait_until(lambda: all(map(moved, self.primaries)), "an atomic migration")
        for slot in slots:
            self.owners[slot] = target

    def fail_over(self, primary, *how):
        self.settle()
        self.replicas[primary].call("CLUSTER", "FAILOVER", *how)
        return self.await_promotion(primary)

    def agree_on_slots(self):
        def owners(server):
            return tuple(
                sorted(
                    (first, last, owner[1])
                    for first, last, owner, *_ in server.call("CLUSTER", "SLOTS")
                )
            )

        wait_until(lambda: len(set(map(owners, self.servers))) == 1, "one slot map")

    def await_promotion(self, primary):
        heir = self.replicas.pop(primary)
        wait_until(lambda: heir.info("replication", "role") == "master", "a promotion")
        self.replicas[heir] = primary
        self.primaries[self.primaries.index(primary)] = heir
        self.owners = [heir if owner is primary else owner for owner in self.owners]
        return heir

    def reset(self):
        for server in self.primaries:
            server.reset()


class Sentinel(Server):
    def __init__(self, stack, *lines, kind=KIND):
        """`lines` are those of its config file."""
        self.kind = kind
        servers.Server.__init__(self, stack, program(kind))
        config = self.folder / "sentinel.conf"
        config.write_text("".join(f"{line}\n" for line in lines))
        self._command[1:1] = [config, "--sentinel"]
        self.start()

    def about(self, subject, service="main"):
        """The entries that SENTINEL REPLICAS or SENTINEL SENTINELS lists."""
        entries = self.call("SENTINEL", subject, service)
        return [dict(zip(each[::2], each[1::2], strict=True)) for each in entries]

    @property
    def primary_port(self):
        return int(self.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1])


class Watched:
    """A primary and a replica, which sentinels watch as the service `main`.

    The sentinels are told of each other and of the replica, which spares seconds of discovery.
    """

    def __init__(self, stack, *, sentinels=3, down_after_ms=60_000):
        self.primary = Server(stack)
        self.replica = Server(stack, "--replicaof", HOST, self.primary.port)
        self.settle()
        self.sentinels = []
        for number in range(sentinels):
            known = [
                f"sentinel known-sentinel main {HOST} {each.port} {i:040}"
                for i, each in enumerate(self.sentinels)
            ]
            sentinel = Sentinel(
                stack,
                f"sentinel myid {number:040}",
                f"sentinel monitor main {HOST} {self.primary.port} {sentinels // 2 + 1}",
                f"sentinel down-after-milliseconds main {down_after_ms}",
                "sentinel failover-timeout main 4000",
                f"sentinel known-replica main {HOST} {self.replica.port}",
                *known,
            )
            self.sentinels.append(sentinel)

    @property
    def url(self):
        return f"redis+sentinel://{','.join(each.address for each in self.sentinels)}/main"

    def call(self, *command):
        return self.primary.call(*command)

    def pipe(self, commands):
        return self.primary.pipe(commands)

    def settle(self):
        """Wait until the replica has everything."""
        wait_until(lambda: self.replica.info("replication", "master_link_status") == "up", "a sync")
        self.primary.call("PUBLISH", "settle", "")  # WAIT is about this connection's last write.
        wait_until(lambda: self.primary.call("WAIT", 1, 100), "the replica")

    def wait_until_acquainted(self):
        """Wait until each sentinel knows all others, as an election needs."""
        others = len(self.sentinels) - 1
        wait_until(
            lambda: all(len(each.about("SENTINELS")) == others for each in self.sentinels),
            "the sentinels to meet",
        )

    def begin_failover(self):
        """The last sentinel leads it, so the first in the URL is not the first to know."""
        wait_until(lambda: self.sentinels[-1].call("SENTINEL", "FAILOVER", "main"), "a failover")

    def fail_over(self):
        """Returns the old primary, which goes on taking writes for about ten seconds."""
        self.begin_failover()
        return self.await_promotion()

    def await_promotion(self):
        wait_until(lambda: self.sentinels[-1].primary_port == self.replica.port, "a promotion")
        self.primary, self.replica = self.replica, self.primary
        wait_until(lambda: self.primary.call("PING"), "a new link")  # A promotion ends all links.
        return self.replica


def everywhere(deployment, *command):
    return [server.call(*command) for server in deployment.primaries]


def fill(deployment, count, name=b"key:%d"):
    keys = {name % i for i in range(count)}
    deployment.pipe(("SET", key, 1) for key in keys)
    return keys


def now_ms():
    return int(time.time() * 1000)
