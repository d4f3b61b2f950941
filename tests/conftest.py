"""Every server is real, on loopback, and started here.

`server`, `cluster`, `deployment` (each of those two in turn) and `postgres` are shared, and emptied
for each test. `new_server` and `new_cluster` make private ones, which a test may wreck.
"""

import contextlib
import functools

import hypothesis
import pytest

from tests.support.postgres import Postgres
from tests.support.servers import Cluster, Server

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in "URL", "PASSWORD", "SENTINEL_PASSWORD":
        monkeypatch.delenv(f"FFSCAN_{name}", raising=False)
        monkeypatch.delenv(f"FFSCAN_OTHER_{name}", raising=False)


@pytest.fixture(scope="session")
def shared():
    """Makes each kind of deployment once per test process."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: kind(stack))


@pytest.fixture
def server(shared):
    shared(Server).reset()
    return shared(Server)


@pytest.fixture
def cluster(shared):
    shared(Cluster).reset()
    return shared(Cluster)


@pytest.fixture(params=["server", "cluster"])
def deployment(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def postgres(shared):
    shared(Postgres).reset()
    return shared(Postgres)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_server(stack):
    return functools.partial(Server, stack)


@pytest.fixture
def new_cluster(stack):
    return functools.partial(Cluster, stack)
