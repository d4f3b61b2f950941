"""A simulated cluster and a real one in step: what is done to one is done to the other."""

import shlex
import socket
import time

import hiredis
import trio

import ffscan
from ffscan._io.connection import pack
from ffscan.state import key_slot, parse_node
from ffscan.testing import SimulatedCluster
from tests.faults.scenarios import cut_off
from tests.support.servers import HOST, wait_until

A, B, REPLICA_OF_A, REPLICA_OF_B = NODES = [f"node{n}:6379" for n in ("1a", "2a", "1b", "2b")]
SLOT = key_slot("{b}")
"""The slot that migrates. It begins on A, and that of `{a}` lies on B."""
ALL_PACKETS, NO_PACKETS = -2, -1
"""What Valkey's DEBUG DROP-CLUSTER-PACKET-FILTER is to drop."""


class Twins:
    """Each question goes to both clusters, and fails unless they agree. Nodes go by the simulated
    cluster's addresses. A command is a tuple, or a line of words."""

    def __init__(self, real):
        self.real = real
        self.simulated = SimulatedCluster(primaries=2, replicas=1, keys=0)
        servers = [*real.primaries, *map(real.replicas.get, real.primaries)]
        self.servers = dict(zip(NODES, servers, strict=True))
        self._setslots = {}

    def ask(self, node, *commands, view=lambda replies: replies):
        """The replies on one new connection. They need only agree in what `view` makes of them."""
        commands = [shlex.split(each) if isinstance(each, str) else each for each in commands]
        simulated, real = (view(self._plain(send(node, *commands))) for send in self._senders)
        assert simulated == real, f"{commands}: simulated {simulated}, real {real}"
        return real

    def walk(self, node, command, options=""):
        """All that a cursor command gives from 0 to 0, sorted. Cursors and pages may differ."""
        width = 2 if command.startswith(("HSCAN", "ZSCAN")) else 1

        def walk(send):
            found, cursor = set(), 0
            while cursor != b"0":
                ((cursor, page),) = send(node, [*command.split(), cursor, *options.split()])
                found.update(b"=".join(page[i : i + width]) for i in range(0, len(page), width))
            return sorted(found)

        simulated, real = map(walk, self._senders)
        assert simulated == real, f"{command} {options}: simulated {simulated}, real {real}"
        return real

    def witnesses(self, node):
        """What ffscan makes of the node's word about itself: the simulated, then the real."""
        words = "CLUSTER NODES", "CLUSTER INFO", "INFO server", "INFO commandstats"
        words += ("INFO replication",)
        for send in self._senders:
            listing, health, *info = send(node, *map(str.split, words))
            yield parse_node(node, "~", listing, health, b"".join(info))

    def witness(self, node):
        """The real node's witness, which agrees in all but its names and its epoch."""
        simulated, real = self.witnesses(node)
        for field in "ok", "owned", "migrating", "importing", "sent", "received":
            ours, theirs = getattr(simulated, field), getattr(real, field)
            assert ours == theirs, f"{field} of {node}: simulated {ours}, real {theirs}"
        # Valkey counts a SETSLOT twice if it waits for a replica, so only its rise can agree.
        last = self._setslots.get(node, (0, 0))
        assert (simulated.setslots > last[0]) == (real.setslots > last[1])
        self._setslots[node] = simulated.setslots, real.setslots
        assert bool(simulated.follows) == bool(real.follows)
        return real

    def gossip(self, node):
        """The primaries that the node knows of, and the slots that it believes each to own."""

        def claims(replies):
            lines = map(str.split, replies[0].decode().splitlines())
            names = {server.address: name for name, server in self.servers.items()}
            return {
                names.get(address := line[1].partition("@")[0], address): " ".join(
                    word for word in line[8:] if not word.startswith("[")
                )
                for line in lines
                if "master" in line[2]
            }

        return self.ask(node, "CLUSTER NODES", view=claims)

    def run(self, work):
        """The result of `await work(client)`, with ffscan's own client."""

        async def on_real_servers():
            async with ffscan.connect(self.real.url) as client:
                return await work(client)

        simulated, real = self.simulated.run(work), trio.run(on_real_servers)
        assert simulated == real, f"simulated {simulated}, real {real}"
        return real

    def let_pass(self, seconds):
        """Real keys are restored as they would be after so long, since nobody wants to wait."""
        self.simulated.run(lambda _: trio.sleep(seconds))
        for server in self.real.primaries:
            for key in server.call("KEYS", "*"):
                left, dump = server.pipe([("PTTL", key), ("DUMP", key)])
                life = 0 if left == -1 else max(1, left - seconds * 1000)
                server.call("RESTORE", key, life, dump, "REPLACE", "IDLETIME", seconds)
        time.sleep(0.005)

    def strike(self, kind, choice=0):
        """Let a fault strike the simulated cluster, and do the like to the real one."""
        assert self.simulated.strike(kind, slot=SLOT, choice=choice)
        getattr(self, f"_{kind}")()

    def _open_migration(self):
        self.real.open_migration(SLOT, self.servers[B])
        self._move_keys()

    def _move_keys(self):
        """The simulated cluster has chosen which."""
        (moved,) = self.simulated.call(B, ("CLUSTER", "GETKEYSINSLOT", SLOT, 100))
        if moved:
            self.servers[A].call("MIGRATE", HOST, self.servers[B].port, "", 0, 9000, "KEYS", *moved)

    def _finish_migration(self):
        if "has not heard" not in self.simulated.history[-1]:
            self.real.finish_migration(SLOT, self.servers[B])
            return
        self.real.move_keys(SLOT, self.servers[B], 100)
        self.servers[B].call("CLUSTER", "SETSLOT", SLOT, "NODE", self.servers[B].id)
        self.real.owners[SLOT] = self.servers[B]

    def _migrate_atomically(self):
        self.real.move_atomically([SLOT], self.servers[B])
        wait_until(lambda: not self.servers[A].call("DBSIZE"), "the source to drop its keys")

    def _call_off_migration(self):
        self._open_migration()
        self.servers[A].call("CLUSTER", "SETSLOT", SLOT, "STABLE")

    def _delay_gossip(self):
        assert self.simulated.history[-1].endswith("gossip stops reaching node1a")
        self.servers[A].call("DEBUG", "DROP-CLUSTER-PACKET-FILTER", ALL_PACKETS)

    def _cut_replica(self):
        self.real.settle()
        cut_off(self.servers[REPLICA_OF_A])

    def _take_over(self):
        self.servers[REPLICA_OF_A].call("CLUSTER", "FAILOVER", "TAKEOVER")
        heir = self.real.await_promotion(self.servers[A])
        wait_until(lambda: heir.call("EXISTS", "{b}") == 0, "the new primary to serve")

    def _fail_over_losing_writes(self):
        self._take_over()
        self.real.settle()
        self.real.agree_on_slots()

    def _depose(self):
        self.real.settle()
        self.servers[A].call("DEBUG", "DROP-CLUSTER-PACKET-FILTER", ALL_PACKETS)
        self._take_over()

    def _heal(self):
        self.servers[A].call("DEBUG", "DROP-CLUSTER-PACKET-FILTER", NO_PACKETS)
        self.real.agree_on_slots()
        self.real.settle()

    def _restart_losing_writes(self):
        """Its snapshot is the one that `_restart` saved."""
        self.servers[A].kill()
        self._restart_and_settle()

    def _undo_migration(self):
        self.real.undo_migration(SLOT, self.servers[B])

    def _leave_stray(self):
        key = self.simulated.history[-1].split("stray key ")[1].split()[0]
        slot = key_slot(key)
        owner = self.real.owners[slot]
        (host,) = set(self.real.primaries) - {owner}
        host.call("CLUSTER", "SETSLOT", slot, "IMPORTING", owner.id)
        host.pipe([("ASKING",), ("SET", key, "stray"), ("CLUSTER", "SETSLOT", slot, "STABLE")])
        host.call("CONFIG", "RESETSTAT")  # The simulated stray comes with no SETSLOT.

    def _fail_over(self):
        self.real.fail_over(self.servers[A])
        self.real.settle()
        self.real.agree_on_slots()

    def _restart(self):
        assert self.simulated.history[-1].endswith("node1a restarts with its data")
        self._restart_and_settle()

    def _restart_and_settle(self):
        self.servers[A].restart()
        self.real.wait_until_ok()
        self.real.settle()

    def put_back(self):
        """Leave the real cluster empty, with its slots where they began."""
        real, first = self.real, self.real.primaries[0]
        real.reset()
        for server in real.primaries:
            server.call("CLUSTER", "SETSLOT", SLOT, "STABLE")
        if real.owners[SLOT] is not first:
            real.agree_on_slots()
            real.move_slot(SLOT, first)
            real.agree_on_slots()
        real.reset()

    @property
    def _senders(self):
        return self.simulated.call, self._call_real

    def _call_real(self, node, *commands):
        reader, replies = hiredis.Reader(notEnoughData=...), []
        with socket.create_connection((HOST, self.servers[node].port), timeout=30) as line:
            line.sendall(b"".join(pack(commands)))
            while len(replies) < len(commands):
                reply = reader.gets()
                if reply is ...:
                    received = line.recv(65536)
                    assert received, "the server has hung up"
                    reader.feed(received)
                else:
                    replies.append(reply)
        return replies

    def _plain(self, reply):
        """An error becomes text: its code, and a redirect's slot and node. Servers word the rest
        as they like. One that says "does not model" stays whole, so that it agrees with nothing."""
        if isinstance(reply, list):
            return [self._plain(each) for each in reply]
        if not isinstance(reply, Exception):
            return reply
        words = getattr(reply, "words", str(reply))
        for node, server in self.servers.items():
            words = words.replace(server.address, node)
        is_whole = words.startswith(("MOVED", "ASK")) or "does not model" in words
        return words if is_whole else words.split()[0]
