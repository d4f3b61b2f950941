"""The public `Site`, which adds FlowFabric's setting to those that the runner knows."""

import attrs

from ffscan._runner.site import BaseSite


@attrs.frozen(kw_only=True)
class Site(BaseSite):
    """What a scanner's `find_partitioning` is given: the server, and the settings of the run."""

    tag_prefix: str | None = None
    """`Config.tag_prefix`."""
