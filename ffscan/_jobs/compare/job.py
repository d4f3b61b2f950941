"""A comparison of two deployments, as a job on the walk."""

from collections.abc import Callable

from ffscan._io.client import Client
from ffscan._jobs.compare.bookmark import Bookmark
from ffscan._jobs.compare.result import Compared, Difference
from ffscan._keyspace.selection import Selection
from ffscan._scan.options import Options

TTL_TOLERANCE = 5.0

OnDifference = Callable[[Difference], object]
OnCompared = Callable[[Compared], object]


class Comparison:
    """One run. It has a result also after it has failed or been cancelled.

    Making one raises `ConfigError` for a wrong argument, and `TokenError` if `resume` is of
    another selection or other settings.
    """

    def __init__(
        self,
        selection: Selection,
        options: Options,
        *,
        every_db: bool = False,
        names_only: bool = False,
        ttl_tolerance: float = TTL_TOLERANCE,
        resume: Bookmark | None = None,
    ) -> None:
        self._mark = resume or Bookmark()

    async def run(
        self,
        client: Client,
        other: Client,
        on_difference: OnDifference | None = None,
        on_progress: OnCompared | None = None,
    ) -> Compared:
        """Do it. Each difference is passed on before any `state` that is past it.

        Raises `ConfigError` if both clients lead to the same keys.
        """
        raise NotImplementedError

    def so_far(self) -> Compared:
        """The result without its families, which is quick enough for a progress bar."""
        return Compared(state=self._mark)

    def result(self) -> Compared:
        return self.so_far()
