import collections
import logging

import attrs
import pytest
import trio

import ffscan
from tests.support.running import reports_of, run, running
from tests.support.servers import free_port, wait_until


@attrs.frozen
class Custom:
    scan_partition: object
    partitions: int | None = 4
    name: str = "custom"
    interval: float = 0.05


async def count(ctx):
    return ffscan.ScanResult(outcomes={"visited": 1})


def test_one_cycle_visits_each_partition_and_names_the_outcomes(server):
    summary = run(server, Custom(count), Custom(count, partitions=None, name="all"))
    assert (summary.complete, summary.clean) == (True, True)
    assert (summary["custom"].outcomes, summary["all"].outcomes) == (
        {"visited": 4},
        {"visited": 256},
    )
    assert (summary.outcomes["visited"], summary.outcomes["never"]) == (260, 0)


def test_the_partition_count_comes_from_the_config_or_else_the_deployment(server):
    server.call("HSET", "ff:config:partitions", "num_flow_partitions", 8)
    assert run(server, Custom(count, None)).outcomes["visited"] == 8
    assert run(server, Custom(count, None), partitions=3).outcomes["visited"] == 3


def test_shards_split_the_partitions(server):
    async def name(ctx):
        ctx.record(**{str(ctx.partition): 1})

    shares = [set(run(server, Custom(name, 5), shard=(i, 2)).outcomes) for i in range(2)]
    assert shares == [{"0", "2", "4"}, {"1", "3"}]


def test_a_partition_that_fails_or_hangs_is_reported_and_tried_again(server):
    async def scan(ctx):
        ctx.record(begun=1)
        if ctx.cycle == 1 and ctx.partition == 1:
            raise KeyError("boom")
        if ctx.cycle == 1 and ctx.partition == 2:
            await trio.sleep_forever()
        ctx.record(ended=1)

    first, second = reports_of(server, Custom(scan), cycles=2, timeout=0.2)
    assert {p: type(error) for p, error in first.errors.items()} == {1: KeyError, 2: TimeoutError}
    assert (first.outcomes, first.complete) == ({"begun": 4, "ended": 2}, False)
    assert (second.outcomes, second.complete) == ({"begun": 4, "ended": 4}, True)
    assert not run(server, Custom(scan), cycles=2, timeout=0.2).complete


def test_a_hung_partition_delays_neither_the_others_nor_the_reports(server):
    passes = collections.Counter()

    async def scan(ctx):
        passes[ctx.partition] += 1
        if ctx.partition == 0:
            await trio.sleep_forever()

    with running(server, Custom(scan), timeout=100) as reports:
        wait_until(lambda: len(reports) >= 5 and passes[1] >= 5, "five ticks")
    assert passes[0] == 1
    assert all(0 in report.pending and not report.complete for report in reports)


def test_a_pass_that_is_cut_off_goes_on_at_once_from_its_position(server):
    async def scan(ctx):
        if (step := ctx.position or 0) < 3:
            ctx.record(steps=1, position=step + 1)
            await trio.sleep_forever()

    summary = run(server, Custom(scan, 1, interval=100), timeout=0.05)
    assert (summary.outcomes, summary.complete) == ({"steps": 3}, True)


def test_an_unreachable_server_is_an_error_at_the_start():
    with pytest.raises(ffscan.NodeError, match="nothing listens there"):
        run(f"redis://127.0.0.1:{free_port()}", cycles=None)


def test_a_server_that_goes_away_is_waited_for_with_one_line_each_way(new_server, caplog):
    caplog.set_level(logging.INFO, "ffscan")
    server = new_server()

    async def ping(ctx):
        await ctx.client.execute("PING")

    with running(server, Custom(ping, 256), Custom(ping, 256, "other")) as reports:
        wait_until(lambda: reports, "a first cycle")
        server.kill()
        wait_until(lambda: sum(len(each.errors) for each in list(reports)) > 1000, "failures")
        server.restart()
        wait_until(lambda: "recovered" in caplog.text and reports[-1].complete, "recovery")
    assert [server.address in message for message in caplog.messages] == [False, True, True]


def test_an_error_in_on_report_ends_the_run_bare(server):
    with pytest.raises(ZeroDivisionError):
        run(server, Custom(count), cycles=None, on_report=lambda report: 1 / 0)


def test_no_data_is_never_healthy(deployment, caplog):
    summary = run(deployment)
    assert (summary.no_data, summary.complete, summary.clean) == (True, False, False)
    assert "found no FlowFabric data" in caplog.text


@pytest.mark.parametrize(
    ("field", "make"),
    [
        *(
            (field, lambda field=field, value=value: ffscan.Config("redis://h", **{field: value}))
            for field, value in [
                ("partitions", 0),
                ("partitions", 10**6),
                ("partitions", True),
                ("cycles", 0),
                ("timeout", float("nan")),
                ("shard", (2, 2)),
                ("on_report", "print"),
                ("tag_prefix", "{fp}"),
                ("scanners", []),
                ("scanners", [ffscan.IndexReconciler]),
                ("scanners", [object()]),
                ("scanners", [Custom(lambda ctx: None)]),
                ("scanners", [Custom(count), Custom(count)]),
                ("address_map", {"a:b": "c"}),
            ]
        ),
        ("URL", lambda: ffscan.Config("localhost:6379")),
        ("dry_run", lambda: ffscan.Config("redis://h", scanners=[Custom(count)], dry_run=True)),
        ("interval", lambda: ffscan.SuspensionTimeoutScanner(interval=0)),
        ("namespace", lambda: ffscan.SuspensionTimeoutScanner(namespace="")),
        ("instance_tag", lambda: ffscan.SuspensionTimeoutScanner(instance_tag="blue")),
        ("lanes", lambda: ffscan.IndexReconciler(lanes="mail")),
        ("repair", lambda: ffscan.IndexReconciler(repair="no")),
    ],
)
def test_bad_config_fails_at_construction_and_names_the_field(field, make):
    with pytest.raises(ffscan.ConfigError, match=field):
        make()
