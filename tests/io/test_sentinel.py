"""Finding the primary through real sentinels, and never working against a demoted one."""

import contextlib
import time
import traceback

import pytest
import trio
import trustme

import ffscan
from ffscan._demo.executions import Execution, config_hash, storing
from ffscan._jobs.stats.census import Census
from ffscan._keyspace.selection import Selection
from ffscan._reports.report import caveats
from ffscan._scan.options import Options
from ffscan.state._sentinels import Opinion, Primary, parse_opinion, verdict
from tests.faults.scenarios import cut_off
from tests.support.running import cli
from tests.support.servers import HOST, Sentinel, Watched, fill, free_port, wait_until


@pytest.fixture
def watched(stack):
    return Watched(stack)


def sentinel_of(stack, port, *lines, host=HOST):
    """A sentinel on its own, which never fails over."""
    return Sentinel(stack, f"sentinel monitor main {host} {port} 2", *lines)


def url_of(*sentinels, path="main"):
    return f"redis+sentinel://{','.join(each.address for each in sentinels)}/{path}"


def scanned(url, **access):
    return set(ffscan.scan_keys(url, **access))


def refused(url, kind, message):
    with pytest.raises(kind, match=message) as caught:
        scanned(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value, limit=0))


def test_a_wrong_url_gets_cause_and_cure(stack, server):
    sentinel, nobody = sentinel_of(stack, server.port), f"{HOST}:{free_port()}"
    refused(url_of(sentinel, path="mian"), ffscan.ConfigError, "no service 'mian'.*it lists main")
    refused(sentinel.url, ffscan.ConfigError, rf"redis\+sentinel://{sentinel.address}/")
    refused(url_of(server), ffscan.ConfigError, "is no sentinel; .*redis://")
    refused(
        f"redis+sentinel://{nobody}/main", ffscan.NodeError, "no sentinel can be asked.*listens"
    )
    refused(url_of(sentinel, path="main/99"), ffscan.AccessError, "has no database 99")
    with_password = f"{url_of(sentinel)}?sentinel_password=hunter2"
    refused(with_password, ffscan.AccessError, "has no password; remove .*sentinel_password")
    with_tls = f"{url_of(sentinel)}?ssl=true&socket_timeout=0.2"
    refused(with_tls, ffscan.NodeError, r"use redis\+sentinel:// if it has no TLS")


def test_address_map_applies_to_the_primary(stack, server):
    keys, announced = fill(server, 10), free_port()
    url = url_of(sentinel_of(stack, announced))
    refused(url, ffscan.NodeError, "sentinels name it as the primary.*address_map")
    assert scanned(url, address_map={f"{HOST}:{announced}": server.address}) == keys


def test_tls_a_database_and_separate_credentials(stack, new_server, tmp_path):
    """The sentinel would accept the data servers' password, were it ever sent there."""
    ca = trustme.CA()
    ca.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    ca.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "own.pem")
    tls = {"cert-file": pem, "key-file": pem, "ca-cert-file": ca_file, "auth-clients": "no"}
    data_port, sentinel_port = free_port(), free_port()
    options = [word for name, value in tls.items() for word in (f"--tls-{name}", value)]
    server = new_server("--tls-port", data_port, *options)
    server.call("SELECT", 3)
    keys = fill(server, 10)
    server.call("ACL", "SETUSER", "app", "on", ">hunter-data", "~*", "+scan", "+select", "+info")
    lines = [f"tls-{name} {value}" for name, value in tls.items()]
    sentinel = sentinel_of(stack, data_port, f"tls-port {sentinel_port}", *lines)
    sentinel.call("ACL", "SETUSER", "app", "on", ">hunter-data", "+@all")
    sentinel.call("ACL", "SETUSER", "watcher", "on", ">hunter-own", "+sentinel")
    sentinel.call("ACL", "SETUSER", "default", ">hunter-default")

    url = f"rediss+sentinel://app:hunter-data@{HOST}:{sentinel_port}/main/3?ssl_ca_certs={ca_file}"
    own = "&sentinel_username=watcher&sentinel_password=hunter-own"
    assert scanned(url + own) == keys
    assert scanned(url + "&sentinel_password=hunter-default") == keys
    refused(url, ffscan.AccessError, "the sentinel .* wants a password.*sentinel_password")
    refused(url + own + "x", ffscan.AccessError, "the sentinel .* not accept.*sentinel_password")
    wrong_for_data = url.replace("hunter-data", "hunter-x") + own
    refused(wrong_for_data, ffscan.AccessError, f":{data_port} does not accept")
    refused(url.partition("?")[0], ffscan.AccessError, "ssl_ca_certs")


def test_sentinels_that_are_down_frozen_or_stale_are_passed_over(stack, watched):
    stale = sentinel_of(stack, watched.fail_over().port)
    keys = fill(watched, 10)
    down, frozen, leader = watched.sentinels
    down.kill()
    with frozen.frozen():
        assert scanned(url_of(stale, down, frozen, leader) + "?socket_timeout=600") == keys


def test_the_newest_word_wins_and_is_not_forgotten_at_once():
    old, new = Primary("a", 1, epoch=4), Primary("b", 1, epoch=5)
    assert verdict([Opinion(old), Opinion(old), Opinion(new)], []) == Opinion(new)
    assert verdict([Opinion(old)], earlier=[Opinion(new)]) is None
    assert verdict([Opinion(old), Opinion(new, in_touch=False)], []) is None
    assert verdict([Opinion(old), Opinion(old, promoting=True)], []).promoting


def test_an_announced_address_is_checked():
    def named(*address):
        return parse_opinion([[b"config-epoch", b"7"], list(address), [], []]).primary

    assert named(b"::1", b"6379") == Primary("::1", 6379, 7)
    assert named(b"db-0.internal", b"1") == Primary("db-0.internal", 1, 7)
    for address in [(), (b"a",), (b"a", b"65536"), (b"/run/x", b"1"), (b"a", 1)]:
        with pytest.raises(ffscan.ServerError, match="malformed"):
            named(*address)


def test_a_sentinel_that_is_cut_off_with_the_primary_confirms_nothing(stack):
    watched = Watched(stack, down_after_ms=500)
    keys = fill(watched, 10)
    *others, last = watched.sentinels

    def all_down(subject):
        return all(b"s_down" in each[b"flags"] for each in last.about(subject))

    for each in others:
        each.kill()
    wait_until(lambda: all_down("SENTINELS"), "the loss of the majority")
    assert scanned(watched.url) == keys  # It would hear of a promotion from the replica.
    watched.replica.kill()
    wait_until(lambda: all_down("REPLICAS"), "the loss of the replica")
    refused(watched.url, ffscan.NodeError, "cut off from the others")


def test_a_replica_is_not_read_although_the_sentinels_name_it(stack, new_server):
    replica = new_server("--replicaof", HOST, free_port())
    refused(url_of(sentinel_of(stack, replica.port)), ffscan.NodeError, "but it is a replica")


async def test_the_client_leaves_a_primary_that_still_takes_writes(watched):
    """No write is acknowledged by the old primary once the failover has been under way a while."""
    old, new = watched.primary, watched.replica
    async with ffscan.connect(watched.url) as client:
        await client.execute("SET", "before", 1)
        watched.begin_failover()
        await trio.sleep(0.3)
        await client.execute("SET", "after", 1)
        assert client.node_for("after") == new.address
    watched.await_promotion()
    assert old.info("replication", "role") == "master"
    assert (old.call("GET", "after"), new.call("GET", "after")) == (None, b"1")


async def test_a_reply_from_a_primary_that_hung_and_was_replaced_is_no_success(watched):
    hanging = contextlib.ExitStack()

    def fail_over_and_thaw():
        with hanging:
            watched.fail_over()

    async with ffscan.connect(watched.url) as client, trio.open_nursery() as nursery:
        await client.execute("PING")
        hanging.enter_context(watched.primary.frozen())
        nursery.start_soon(trio.to_thread.run_sync, fail_over_and_thaw)
        with pytest.raises(ffscan.NodeError, match="no longer the primary") as caught:
            await client.execute("INCR", "n")
    assert caught.value.may_have_run


async def test_scans_get_no_credit_from_a_demoted_primary(watched):
    """The old primary is emptied, so it would end any cursor at once."""
    members = {b"%d" % n for n in range(1000)}
    watched.call("SADD", "set", *members)
    keys = fill(watched, 1000) | {b"set"}
    watched.settle()
    async with (
        ffscan.connect(watched.url) as client,
        ffscan.scan(client, count=50) as pages,
        ffscan.scan_members(client, "set", count=50) as member_pages,
    ):
        first, first_members = await anext(pages), await anext(member_pages)
        watched.fail_over().call("FLUSHALL")
        assert {*first.keys, *[key async for page in pages for key in page.keys]} == keys
        rest = [member async for page in member_pages for member in page.members]
        assert {*first_members.members, *rest} == members
    resume = ffscan.ScanState.from_token(first.state.to_token())
    async with ffscan.connect(watched.url) as client, ffscan.scan(client, resume=resume) as pages:
        assert {*first.keys, *[key async for page in pages for key in page.keys]} == keys


async def test_stats_says_how_many_keys_a_failover_made_it_count_twice(watched):
    keys, old = fill(watched, 3000), watched.primary
    watched.settle()
    census = Census(Selection(), ffscan.ScanState.start(), Options(count=100), 10)

    def fail_over_once(_db, _facts):
        if watched.primary is old:
            watched.fail_over()

    async with ffscan.connect(watched.url) as client:
        await census.run(client, fail_over_once)
    stats = census.result()
    twice = stats.keys - len(keys)
    assert stats.overcount_keys == twice > 0
    assert f"may be over by up to {twice:,} keys" in " ".join(caveats(stats))


async def test_a_delete_goes_over_again_what_the_old_primary_took_with_it(watched):
    """The failover comes with the last write, and the replica has had none of them."""
    keys, old = fill(watched, 500), watched.primary
    watched.call("SET", "other", 1)
    watched.settle()
    cut_off(watched.replica)

    def fail_over_at_the_end(progress):
        if progress.changed == len(keys) and watched.primary is old:
            watched.fail_over()

    async with ffscan.connect(watched.url) as client:
        done = await ffscan.delete_keys(client, match="key:*", on_progress=fail_over_at_the_end)
    assert done.complete
    assert watched.primary is not old
    assert watched.call("KEYS", "*") == [b"other"]


async def test_scanners_follow_a_failover_with_and_without_leases(watched):
    """What is due on the old primary alone is never handled."""
    handled = {"plain": set(), "leased": set()}

    async def handle(ctx, item):
        handled[item.key.decode()].add(item.member)

    async def until_handled(member):
        watched.pipe(("ZADD", key, time.time(), member) for key in handled)
        with trio.fail_after(20):
            while any(
                member not in seen or watched.call("ZCARD", k) for k, seen in handled.items()
            ):
                await trio.sleep(0.02)

    scanners = [
        ffscan.DeadlineScanner(
            name=key, key=key, unit="seconds", handler=handle, interval=0.05, lease=lease
        )
        for key, lease in [("plain", 30), ("leased", 5)]
    ]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ffscan.run_scanners, ffscan.Config(watched.url, scanners=scanners))
        await until_handled(b"before")
        old = await trio.to_thread.run_sync(watched.fail_over)
        await trio.sleep(0.3)
        old.pipe(("ZADD", key, time.time(), "lost") for key in handled)
        await until_handled(b"after")
        nursery.cancel_scope.cancel()
    assert handled == {"plain": {b"before", b"after"}, "leased": {b"before", b"after"}}


async def test_a_lease_is_renewed_on_the_new_primary(watched):
    """The handler outlasts its first lease, and is neither cancelled nor started again."""
    events = []

    async def handle(ctx, item):
        events.append("start")
        await trio.to_thread.run_sync(watched.settle)
        await trio.to_thread.run_sync(watched.fail_over)
        await trio.sleep(3)
        events.append("end")

    watched.call("ZADD", "due", time.time(), "job")
    scanner = ffscan.DeadlineScanner(
        name="due", key="due", unit="seconds", handler=handle, interval=0.05, lease=3
    )
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ffscan.run_scanners, ffscan.Config(watched.url, scanners=[scanner]))
        with trio.fail_after(20):
            while "end" not in events or watched.call("ZCARD", "due"):
                await trio.sleep(0.05)
        nursery.cancel_scope.cancel()
    assert events == ["start", "end"]


def test_check_audits_the_new_primary(watched):
    watched.pipe([config_hash(1), *storing(Execution(0) for _ in range(5))])
    watched.settle()
    watched.fail_over().call("FLUSHALL")
    done = cli("check", watched.url)
    assert "clean: 5 executions checked" in done.stderr
    assert done.returncode == 0


async def test_closing_the_client_ends_calls_that_wait_for_a_sentinel_and_later_ones(stack, server):
    sentinel = sentinel_of(stack, server.port)

    async def step():
        with trio.fail_after(5), pytest.raises(ffscan.Error, match="the client is closed"):
            await ffscan.scan_step(client, ffscan.ScanState.start())

    async with trio.open_nursery() as nursery, ffscan.connect(url_of(sentinel)) as client:
        stack.enter_context(sentinel.frozen())
        await trio.sleep(0.3)  # Until the sentinel's answer is too old.
        nursery.start_soon(step)
        await trio.sleep(0.1)
    await step()
