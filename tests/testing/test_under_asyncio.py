"""The simulated cluster and `open_context`, for those who test under asyncio."""

import asyncio
import os
import re
import subprocess
import sys

import pytest

import ffscan.aio
from ffscan.testing import Fault, SimulatedCluster, open_context
from tests.support.asyncio_tests import under_asyncio

WITH_A_FIXTURE = """
import fastapi_app, pytest_asyncio

@pytest_asyncio.fixture
async def ctx():
    async with SimulatedCluster().connect() as client, open_context(client) as ctx:
        yield ctx

@pytest.mark.asyncio
async def test_the_example(ctx):
    await fastapi_app.abandon(ctx, ffscan.DueItem(key=b"carts", member=b"1", score=0))
    assert await ctx.client.execute("HGET", "cart:1", "state") == b"abandoned"
"""


def test_the_manuals_way_passes_under_pytest_asyncio(pytestconfig, tmp_path):
    root = pytestconfig.rootpath
    blocks = re.findall(r"```python\n(.*?)```", (root / "docs/testing.md").read_text(), re.DOTALL)
    (code,) = [each for each in blocks if "pytest.mark.asyncio" in each]
    (tmp_path / "test_mine.py").write_text(code + WITH_A_FIXTURE)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": f"{root}:{root}/examples"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "2 passed" in result.stdout) == (0, True), result


@under_asyncio
async def test_a_scan_meets_faults_and_the_cluster_can_be_read_meanwhile():
    cluster = SimulatedCluster(
        faults=[Fault("migrate_atomically"), Fault("lose_connection", after=3)]
    )
    async with cluster.connect() as client, ffscan.aio.scan(client) as pages:
        assert {key async for page in pages for key in page.keys} >= cluster.stable_keys
    assert cluster.history


@under_asyncio
async def test_records_show_at_once_and_leaving_waits_for_tasks():
    async def work():
        await asyncio.sleep(0.05)
        ctx.record(late=1)

    async with open_context() as ctx:
        ctx.record(sent=1)
        assert ctx.recorded.outcomes == {"sent": 1}
        with pytest.raises(ffscan.ConfigError, match="finite number"):
            ctx.record(sent="one")
        with pytest.raises(ffscan.ConfigError, match="give open_context one"):
            await ctx.client.execute("PING")
        ctx.start_task(work)
    assert ctx.recorded.outcomes == {"sent": 1, "late": 1}


def test_run_says_where_an_asyncio_handler_belongs():
    with pytest.raises(RuntimeError, match=r"under asyncio, use cluster\.connect"):
        SimulatedCluster().run(lambda client: asyncio.sleep(1))
