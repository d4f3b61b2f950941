"""Finding out what is behind a URL, and hearing from every node of it."""

from collections.abc import Iterable

import attrs
import trio

from ffscan._errors import AccessError, NodeError, ServerError
from ffscan._io.faults import LOST, UNREACHABLE, unreachable
from ffscan._io.greeting import introduce
from ffscan._io.nodes import Nodes
from ffscan._io.sentinel import Sentinels
from ffscan._io.view import Absentee, View
from ffscan._tasks import open_nursery
from ffscan.state import Node, Peer, Topology, parse_peers
from ffscan.state._node_replies import last_heard
from ffscan.state._replies import MalformedReplyError
from ffscan.state._surveys import silent_among, topology_of


class Discovery:
    """Keeps `view`, the result of the latest survey.

    The URL's addresses serve only to learn those of the nodes, because behind a load balancer one
    address may be another node every time.
    """

    view: View

    def __init__(self, nodes: Nodes, sentinels: Sentinels | None = None) -> None:
        self._nodes = nodes
        self.sentinels = sentinels
        self._endpoint = nodes.endpoint
        self._seed = ""
        self._known: set[tuple[Peer, tuple[str, ...]]] = set()
        self._one_at_a_time = trio.Lock()

    async def start(self) -> None:
        """Raises at once, and with the cure, if the deployment cannot be used."""
        if self.sentinels:
            await self._start_behind(self.sentinels)
            return
        self._seed, listing = await self._greet()
        self._endpoint.has_answered.set()
        self._nodes.cluster = listing is not None
        if listing is not None:
            self._known = self._listed(self._seed, listing)
        try:
            view = await self.survey()
        except NodeError as error:
            if listing is None or isinstance(error, AccessError):
                raise
            if error.code not in (UNREACHABLE, LOST):
                raise
            raise self._misannounced(error) from None
        await self._check_announcements(view)

    async def survey(self) -> View:
        """Ask every node about itself. Raises if none answers, or if a primary shuts us out."""
        async with self._one_at_a_time:
            if self.sentinels:
                self.view = await self._ask_primary(*await self.sentinels.primary())
                return self.view
            if not self._nodes.cluster:
                witness = (await self._nodes.witnessed(self._seed)).witness
                self.view = View(Topology([witness], cluster=False, db=self._endpoint.db))
                return self.view
            try:
                self.view = await self._ask_every_node()
            except NodeError:
                seed, listing = await self._greet()
                if listing is not None:
                    self._known |= self._listed(seed, listing)
                self.view = await self._ask_every_node()
            return self.view

    async def _start_behind(self, sentinels: Sentinels) -> None:
        self._nodes.cluster = False
        address, epoch = await sentinels.primary()
        try:
            self.view = await self._ask_primary(address, epoch)
        except NodeError as error:
            if isinstance(error, AccessError) or not error.problem:
                raise
            if error.code not in (UNREACHABLE, LOST):
                raise
            raise NodeError(
                f"{error}. The sentinels name it as the primary: wait for their failover or, if "
                "it has another address from here, set that in address_map (--map)",
                code=error.code,
                node=address,
            ) from None
        self._endpoint.has_answered.set()

    async def _ask_primary(self, address: str, epoch: int) -> View:
        """The sentinels' epoch shows a failover even if the same process is the primary again."""
        self._nodes.keep_only({address})
        witness = attrs.evolve((await self._nodes.witnessed(address)).witness, epoch=epoch)
        return View(Topology([witness], cluster=False, db=self._endpoint.db))

    async def _ask_every_node(self) -> View:
        heard: dict[str, Node] = {}
        errors: dict[str, NodeError] = {}
        listed: set[tuple[Peer, tuple[str, ...]]] = set()
        called: set[tuple[str, tuple[str, ...]]] = set()

        def call(entries: Iterable[tuple[Peer, tuple[str, ...]]]) -> None:
            for peer, addresses in sorted(entries, key=lambda each: "fail" not in each[0].flags):
                if (peer.id, addresses) not in called:
                    called.add((peer.id, addresses))
                    nursery.start_soon(hear, peer, addresses)

        async def hear(peer: Peer, addresses: tuple[str, ...]) -> None:
            try:
                heard[peer.id], listing = await self._hear(peer, addresses)
            except NodeError as error:
                errors[peer.id] = error
            else:
                news = self._listed(heard[peer.id].address, listing) - listed
                listed.update(news)
                call(news)

        async with open_nursery() as nursery:
            call(self._known)
        silent = silent_among((peer for peer, _ in listed or self._known), heard)
        absent = {peer.id: Absentee(peer, errors[peer.id]) for peer in silent}
        denials = [each for each in absent.values() if isinstance(each.error, AccessError)]
        if absent and not heard:
            raise (denials or list(absent.values()))[0].error
        for each in denials:
            if each.peer.slots:
                raise each.error
        self._known = listed
        self._nodes.keep_only({node.address for node in heard.values()})
        return View(topology_of(heard.values(), silent, self._endpoint.db), absent)

    async def _hear(self, peer: Peer, addresses: tuple[str, ...]) -> tuple[Node, bytes]:
        errors = []
        for address in sorted(addresses, key=lambda each: not self._nodes.is_open(each)):
            failure = unreachable(address, "it does not answer", "check that it is running")
            with trio.move_on_after(_wait_for(peer, self._endpoint.timeout)):
                try:
                    said = await self._nodes.witnessed(address)
                except NodeError as error:
                    errors.append(error)
                    continue
                except ServerError as error:
                    failure = unreachable(
                        address, f"what answers there is no cluster node ({error})"
                    )
                else:
                    if said.witness.id == peer.id:
                        return said.witness, said.listing
                    failure = unreachable(address, f"another node than {peer.id[:8]} answers there")
            errors.append(failure)
        if not errors:
            raise NodeError(f"node {peer.id[:8]} has no address", code=UNREACHABLE)
        raise errors[0]

    def _listed(self, asked: str, listing: bytes) -> set[tuple[Peer, tuple[str, ...]]]:
        """The nodes in a reply to CLUSTER NODES, each with the addresses to try for it."""

        def addresses(peer: Peer) -> tuple[str, ...]:
            if "myself" in peer.flags and not peer.hosts:
                return (asked,)
            return tuple(self._endpoint.locate(host, peer.port) for host in peer.hosts if peer.port)

        try:
            peers = [peer for peer in parse_peers(listing) if "handshake" not in peer.flags]
        except MalformedReplyError as error:
            raise MalformedReplyError(error.what, asked) from None
        if not peers:
            raise MalformedReplyError("CLUSTER NODES without a node", asked)
        return {(peer, addresses(peer)) for peer in peers}

    async def _greet(self) -> tuple[str, bytes | None]:
        """The first seed that answers, and its CLUSTER NODES unless it is no cluster."""
        errors = []
        for seed in self._endpoint.seeds:
            try:
                return seed, await introduce(self._nodes, seed)
            except NodeError as error:
                errors.append(error)
            except MalformedReplyError as error:
                raise MalformedReplyError(error.what, seed) from None
        raise next((error for error in errors if isinstance(error, AccessError)), errors[0])

    async def _check_announcements(self, view: View) -> None:
        """Tell a primary that is down, and may be waited for, from one at a wrong address.

        If the cluster keeps hearing from a node that we cannot reach, waiting is of no use.
        """
        fresh_after: dict[str, int] = {}
        with trio.move_on_after(5):
            while suspects := [each for each in view.absent.values() if _may_be_alive(each)]:
                for node in view.topology.nodes[:3]:
                    try:
                        listing = (await self._nodes.witnessed(node.address)).listing
                    except NodeError:
                        return
                    pongs = last_heard(listing)
                    # Gossip still spreads a dead node's last pongs, so only later ones count. A
                    # node pings some peer every second, which makes its newest pong a clock.
                    since = fresh_after.setdefault(node.id, max(pongs.values()) + 1500)
                    for each in suspects:
                        alive = pongs.get(each.peer.id, 0) > since
                        if alive and each.peer.id in (await self.survey()).absent:
                            raise self._misannounced(each.error)
                await trio.sleep(0.2)
                view = await self.survey()

    def _misannounced(self, error: NodeError) -> NodeError:
        host = error.node.rpartition(":")[0]
        address_map = self._endpoint.address_map
        sources = [source for source, target in address_map.items() if target in (error.node, host)]
        if sources:
            cure = f"address_map (--map) sends {sources[0]} there; correct that entry"
        else:
            cure = "The cluster announces that address; translate it with address_map (--map)"
        return NodeError(f"{error.problem or error}. {cure}", code=error.code, node=error.node)


def _wait_for(peer: Peer, timeout: float) -> float:
    """A survey is as slow as its slowest node, so those that matter less get less time.

    None is passed over: a replica may have been promoted, and a failed node may hold a mark.
    """
    if "fail" in peer.flags:
        return timeout * 0.05
    if peer.slots:
        return timeout * 0.5
    return timeout * 0.2


def _may_be_alive(absentee: Absentee) -> bool:
    peer = absentee.peer
    return (
        bool(peer.slots)
        and not peer.flags & {"fail", "fail?"}
        and absentee.error.code in (UNREACHABLE, LOST)
    )
