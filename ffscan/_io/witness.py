"""Running commands on one node, with its word about itself attached to the answer."""

import re
from collections.abc import Sequence

from ffscan._errors import ServerError
from ffscan._io.connection import Command, Link
from ffscan.state._witness import Witnessed, info_commands, witnessing


def witnessed(
    link: Link,
    commands: Sequence[Command],
    *,
    cluster: bool,
    asking: bool = False,
) -> Witnessed:
    """Run `commands` in one transaction with the witness. Blocks. Any error reply is raised."""
    info = [] if link.denies_info else info_commands(cluster=cluster)
    talk = witnessing(link.address, link.name, commands, info, cluster=cluster, asking=asking)
    try:
        asked = next(talk)
        while True:
            asked = talk.send(link.ask(*asked))
    except StopIteration as end:
        said: Witnessed = end.value
        return said
    except ServerError as error:
        if not (info and _refuses_info(error)):
            raise
    link.denies_info = True
    return witnessed(link, commands, cluster=cluster, asking=asking)


def _refuses_info(error: ServerError) -> bool:
    return re.search(r"(?<![|\w])info['`]|command:? info\b", error.words, re.IGNORECASE) is not None
