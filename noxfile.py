"""`nox` runs what CI runs. `nox -l` lists the longer sessions too."""

import shutil
import tempfile
import zipfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = Path(__file__).parent
WORKERS = "--numprocesses=4", "--dist=worksteal"  # The tests mostly wait for servers.


def install(session, *groups):
    # Hundreds of tests start the command, and each would compile it again.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install(
        "-q", "-e", ".[demo,metrics,postgres]", *nox.project.dependency_groups(PROJECT, *groups)
    )


@nox.session
def lint(session):
    """ruff on all code, strict mypy on the source, and the direction of imports."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def tests(session):
    """The tests, the examples and the code in the docs, on Valkey and PostgreSQL."""
    install(session, "test")
    session.run("pytest", "-q", *WORKERS, *session.posargs)


@nox.session(python=["3.11", "3.12", "3.13"])
def pythons(session):
    """The same on each supported Python."""
    tests(session)


@nox.session(reuse_venv=False)
def lowest(session):
    """The tests, with the lowest declared version of every direct dependency."""
    pins = Path(session.create_tmp(), "lowest.txt")
    pins.unlink(missing_ok=True)  # uv would keep the versions in it.
    session.install("-q", "uv")
    options = "--resolution=lowest-direct", "--all-extras", "--no-deps"
    session.run("uv", "pip", "compile", "-q", *options, "-o", pins, "pyproject.toml")
    session.env["PIP_CONSTRAINT"] = str(pins.resolve())
    tests(session)


@nox.session
def faults(session):
    """The fault matrix on Valkey and on Redis 6.2, 7.0, 7.2, 7.4 and 8, and then the soaks."""
    install(session, "test")
    for kind in "valkey", "redis6", "redis7", "redis72", "redis74", "redis8":
        session.run("pytest", "-q", *WORKERS, "tests/faults", env={"FFSCAN_TEST_SERVER": kind})
    session.run("pytest", "-q", "-m", "soak", "--numprocesses=2")


@nox.session
def exhaustive(session):
    """Every interleaving within the large bounds, and the rule less each of its clauses."""
    install(session, "test")
    # The file's name keeps it out of the other sessions.
    options = "--numprocesses=2", "--dist=worksteal", "--timeout=600"
    session.run("pytest", "-q", *options, "tests/exhaustive/large.py", *session.posargs)


@nox.session
def alerts(session):
    """The manual's suggested alerts, in Prometheus's `promtool`, which must be on PATH."""
    if not shutil.which("promtool"):
        session.error(
            "found no promtool; put it on PATH. Prometheus's own releases and Debian's packages "
            "have it, and conda-forge's `prometheus` does not"
        )
    install(session, "test")
    # The file's name keeps it out of the other sessions, which need no promtool.
    session.run("pytest", "-q", "tests/alerts/rules.py", *session.posargs)


@nox.session
def browser(session):
    """The HTML report, in Debian's `chromium`. It leaves screenshots in the session's folder."""
    if not shutil.which("chromium"):
        session.error("found no chromium; put it on PATH, as `apt-get install chromium` does")
    install(session, "test", "browser")
    # The file's name keeps it out of the other sessions, which need no browser.
    options = "--basetemp", session.create_tmp(), "tests/reports/browser.py"
    session.run("pytest", "-q", *options, *session.posargs)


@nox.session
def bench(session):
    """The benchmarks. Name some after `--` to run only those."""
    install(session, "bench")
    # Job queues get environments of their own: arq would hold back redis-py, which is a peer too.
    peers = session.cache_dir.resolve() / "peers"
    if not session.posargs or {"timers-lateness", "timers-drain"} & set(session.posargs):
        for peer in "arq", "pydocket":
            session.run("python", "-m", "venv", peers / peer)
            session.run(peers / peer / "bin/pip", "install", "-q", peer, external=True)
    env = {"FFSCAN_BENCH_PEERS": str(peers)}
    session.run("python", "-m", "tests.benchmarks", *session.posargs, env=env)


@nox.session
def flowfabric(session):
    """Tests and measurements beside a real FlowFabric. Give its server's path after `--`.

    With `tests` or `measure` after the path, only that half runs.
    """
    path, *halves = session.posargs or [""]
    server = Path(session.invoked_from, path)
    if not server.is_file() or not set(halves) <= {"tests", "measure"}:
        session.error("usage: nox -s flowfabric -- PATH_OF_FF_SERVER [tests | measure]")
    install(session, "test")
    if not halves or "tests" in halves:
        env = {"FFSCAN_FLOWFABRIC_SERVER": str(server)}
        # The first test on PostgreSQL waits for FlowFabric's migrations.
        session.run("pytest", "-q", "--timeout=300", "tests/real_flowfabric", env=env)
    if not halves or "measure" in halves:
        session.run("python", "-m", "tests.real_flowfabric.measure", server)


@nox.session(reuse_venv=False)
@nox.parametrize("source", ["wheel", "git"])
def package(session, source):
    """Install the wheel, or the last commit by its git URL, and run the demo somewhere else."""
    with tempfile.TemporaryDirectory() as folder:
        if source == "wheel":
            session.run("python", "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ".")
            (wheel,) = Path(folder).glob("*.whl")
            with zipfile.ZipFile(wheel) as archive:
                data = [ROOT / "ffscan/py.typed", *ROOT.glob("ffscan/**/*.lua")]
                data += ROOT.glob("ffscan/_reports/page/*")
                assert {str(path.relative_to(ROOT)) for path in data} <= set(archive.namelist())
            session.install("-q", f"{wheel}[demo]")
        else:
            session.install("-q", f"ffscan[demo] @ git+{ROOT.as_uri()}")
        with session.chdir(folder):
            session.run("ffscan", "demo")
