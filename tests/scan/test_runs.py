"""Pages may share a witness only where every change would show in it."""

import ffscan
from ffscan._scan.runs import Calm
from tests.support.servers import KIND


async def test_a_slot_that_is_given_up_and_added_again_ends_the_calm(cluster):
    """Redis 8 hides its keys meanwhile, and no epoch changes."""
    node, calm = cluster.primaries[0], Calm()
    async with ffscan.connect(cluster.url) as client:
        nodes = client.parts.nodes
        for _ in range(2):
            calm = calm.after(await nodes.witnessed(node.address))
        assert calm.word_to_lend or KIND == "redis6"
        slot = calm.latest.owned.lowest
        node.pipe(
            [("MULTI",), ("CLUSTER", "DELSLOTS", slot), ("CLUSTER", "ADDSLOTS", slot), ("EXEC",)]
        )
        assert calm.after(await nodes.witnessed(node.address)).word_to_lend is None
