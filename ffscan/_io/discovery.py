"""Finding out what is behind a URL, and hearing from every node of it."""

import functools
from typing import Self

import attrs
import trio

from ffscan._errors import AccessError, NodeError
from ffscan._io.errands import carry_out, run_errand
from ffscan._io.faults import LOST, UNREACHABLE
from ffscan._io.greeting import Greeting, greet
from ffscan._io.nodes import Nodes
from ffscan._io.sentinel import Sentinels
from ffscan.state import Topology
from ffscan.state._node_replies import last_heard
from ffscan.state._surveys import Lead, Surveyor, leads_from, standalone_survey
from ffscan.state._view import Absentee, View


class Discovery:
    """Keeps `view`, the result of the latest survey."""

    view: View

    def __init__(self, nodes: Nodes, sentinels: Sentinels | None = None) -> None:
        self._nodes = nodes
        self.sentinels = sentinels
        self._endpoint = endpoint = nodes.endpoint
        self._surveyor = Surveyor(endpoint.seeds, endpoint.db, endpoint.locate)
        self._greeting = Greeting("")
        self._leads: list[Lead] = []
        self._at_start: Topology | None = None
        self._one_at_a_time = trio.Lock()

    async def start(self) -> None:
        """Raises at once, and with the cure, if the deployment cannot be used."""
        if self.sentinels:
            await self._start_behind(self.sentinels)
            return
        seed, listing, _ = self._greeting = await greet(self._nodes)
        self._endpoint.has_answered.set()
        self._nodes.cluster = listing is not None
        if listing is None:
            self._at_start = (await self.survey()).topology
            return
        self._leads = self._surveyor.leads_in(listing, seed)
        try:
            view = await self.survey()
        except NodeError as error:
            if not _is_out_of_reach(error):
                raise
            raise self._misannounced(error) from None
        await self._check_announcements(view)

    async def start_like(self, other: Self) -> None:
        """Start from what `other` knows of the same deployment, whose seeds may have gone since.

        Raises `AccessError` if a primary denies this database. Other faults may yet pass.
        """
        self._nodes.cluster = other._nodes.cluster
        self._greeting, self._leads, self._at_start = other._greeting, other._leads, other._at_start
        topology = attrs.evolve(other.view.topology, db=self._endpoint.db)
        self.view = attrs.evolve(other.view, topology=topology)
        try:
            await self.survey()
        except NodeError as error:
            if isinstance(error, AccessError):
                raise

    async def survey(self, *, whole: bool = False) -> View:
        """Ask every node about itself. Raises if none answers, or if a primary shuts us out.

        One round of questions tells where to send commands. Credit needs the `whole` survey.
        """
        async with self._one_at_a_time:
            if self.sentinels:
                self.view = await self._ask_server(*await self.sentinels.primary())
            elif not self._nodes.cluster:
                self.view = await self._ask_server(self._greeting.seed)
            else:
                errands = self._surveyor.survey if whole else self._surveyor.round
                run = functools.partial(run_errand, self._nodes)
                self.view = await carry_out(errands(self._leads), run)
                self._leads = leads_from(self.view.topology)
                self._nodes.keep_only(self.view.processes)
            return self.view

    async def _start_behind(self, sentinels: Sentinels) -> None:
        self._nodes.cluster = False
        address, epoch = await sentinels.primary()
        try:
            self.view = await self._ask_server(address, epoch)
        except NodeError as error:
            if not (_is_out_of_reach(error) and error.problem):
                raise
            raise NodeError(
                f"{error}. The sentinels name it as the primary: wait for their failover or, if "
                "it has another address from here, set that in address_map (--map)",
                code=error.code,
                node=address,
            ) from None
        self._endpoint.has_answered.set()

    async def _ask_server(self, address: str, epoch: int = 0) -> View:
        """The sentinels' epoch shows a failover even if the same process is the primary again."""
        self._nodes.keep_only({address})
        witness = attrs.evolve((await self._nodes.witnessed(address)).witness, epoch=epoch)
        try:
            topology = standalone_survey(witness, self._at_start, self._endpoint.db)
        except NodeError:
            self._nodes.keep_only(())  # So that the name is resolved again.
            raise
        return View(attrs.evolve(topology, is_proxy=self._greeting.is_proxy))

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


def _is_out_of_reach(error: NodeError) -> bool:
    return not isinstance(error, AccessError) and error.code in (UNREACHABLE, LOST)


def _may_be_alive(absentee: Absentee) -> bool:
    peer = absentee.peer
    return (
        bool(peer.slots) and not peer.flags & {"fail", "fail?"} and _is_out_of_reach(absentee.error)
    )
