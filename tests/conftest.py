"""Fixtures that hand out real servers. `tests/support/servers.py` says what they can do.

    server, cluster     shared by a worker's tests, and reset before each: keys, scripts,
                        functions, users, settings, statistics, slots. One that a test has
                        wrecked is replaced, which for a cluster costs over two seconds.
    deployment          runs the test on each of those two
    make_server(*args, password=None, clustered=False)
    make_cluster(primaries=3, replicas=0, args=(), password=None, node_timeout=15.0)
                        private ones, which end with the test; `replicas` is per primary
    free_port()         a port that nothing listens on, reserved until the test ends
    program             the server's path, for fixtures of a wider scope

`--server valkey|redis7|redis8`, or FFSCAN_TEST_SERVER, chooses the server.
"""

import contextlib
import os

import hypothesis
import pytest
import redis

from tests.support import cli, recorded
from tests.support.servers import KINDS, Cluster, Server, find_program, reserved_port

hypothesis.settings.register_profile(
    "ffscan",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[
        hypothesis.HealthCheck.too_slow,
        hypothesis.HealthCheck.function_scoped_fixture,
    ],
)
hypothesis.settings.load_profile("ffscan")


def pytest_addoption(parser):
    default = os.environ.get("FFSCAN_TEST_SERVER") or "valkey"
    parser.addoption("--server", default=default, help=f"one of {', '.join(KINDS)}")


def pytest_configure(config):
    if (kind := config.getoption("server")) not in KINDS:
        raise pytest.UsageError(f"the server must be one of {', '.join(KINDS)}, not {kind!r}")
    recorded.cases("healthy.json")  # A wrong folder stops the run here.
    cli.let_children_hear_ctrl_c()


def pytest_report_header(config):
    return f"server: {config.getoption('server')}; recorded cases: {recorded.FOLDER or 'none'}"


def pytest_collection_modifyitems(items):
    def has_no_case(item):
        reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skip"))
        return any(reason.startswith("got empty parameter set") for reason in reasons)

    if recorded.FOLDER is None:
        items[:] = [item for item in items if not has_no_case(item)]


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """The caller's FFSCAN_URL or FFSCAN_PASSWORD must not steer a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FFSCAN_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def program(pytestconfig):
    return find_program(pytestconfig.getoption("server"))


@pytest.fixture(scope="session")
def _shared(program):
    alive = {}

    def fresh(kind):
        if kind in alive:
            with contextlib.suppress(redis.RedisError):
                if alive[kind].reset():
                    return alive[kind]
            alive.pop(kind).__exit__()
        alive[kind] = kind(program).__enter__()
        return alive[kind]

    yield fresh
    for deployment in alive.values():
        deployment.__exit__()


@pytest.fixture
def server(_shared):
    return _shared(Server)


@pytest.fixture
def cluster(_shared):
    return _shared(Cluster)


@pytest.fixture(params=["server", "cluster"])
def deployment(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def _cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def make_server(program, _cleanup):
    return lambda *args, **options: _cleanup.enter_context(Server(program, *args, **options))


@pytest.fixture
def make_cluster(program, _cleanup):
    return lambda **options: _cleanup.enter_context(Cluster(program, **options))


@pytest.fixture
def free_port(_cleanup):
    return lambda: _cleanup.enter_context(reserved_port())
