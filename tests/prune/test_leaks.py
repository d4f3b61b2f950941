"""Finding leaks: the layouts that must be found, and the coincidences that must not."""

import hashlib
import json
import subprocess
import sys
import uuid

import pytest
import trio

import ffscan
from tests.support.running import cli


def sha(n, salt=""):
    return hashlib.sha1(f"{salt}{n}".encode()).hexdigest()


def uid(n, salt=""):
    return str(uuid.UUID(sha(n, salt)[:32]))


def cached(keys):
    return [("SET", key, "x", "EX", 3600) for key in keys]


def layout(index_of, key_of, ids, *, live_every=10, add=("SADD",)):
    """Each id in the index for its number, and a key for one id in `live_every`."""
    ids = list(ids)
    indexes = [(add[0], index_of(n), *add[1:], each) for n, each in enumerate(ids)]
    return indexes + cached(map(key_of, ids[::live_every]))


def find(deployment, **options):
    async def look():
        async with ffscan.connect(deployment.url) as client:
            return await ffscan.find_leaks(client, **options)

    return trio.run(look)


def rules(found):
    return {(each.match, each.target) for each in found.leaks}


def magento():
    ids = [f"69d_BLOCK_{sha(n).upper()}" for n in range(600)]
    tags = "69d_CONFIG", "69d_MAGE", "69d_FPC"
    return [
        *layout(lambda n: f"zc:ti:{tags[n % 3]}", "zc:k:{}".format, ids),
        ("SADD", "zc:ids", *ids),
        ("SADD", "zc:tags", *tags),
    ]


def spring_data(space, ids):
    commands = [("SADD", space, *ids), *cached(f"{space}:{each}" for each in ids[::10])]
    commands += cached(f"{space}:{each}:phantom" for each in [*ids[::10], *ids[1:50:10]])
    for n, each in enumerate(ids):
        indexes = f"{space}:city:{('rome', 'athens', 'oslo')[n % 3]}", f"{space}:age:{n % 47}"
        commands += [("SADD", index, each) for index in indexes]
        commands.append(("SADD", f"{space}:{each}:idx", *indexes))
    return commands


def innocents():
    users = [uid(n, "user") for n in range(300)]
    guests = [uid(n, "guest") for n in range(300)]
    days = [f"2026-{month:02}-{day:02}" for month in range(1, 13) for day in range(1, 29)]
    words = [a + b for a in ("red", "blue", "green", "dark") for b in "abcdefghijklmnop"]
    return [
        ("SADD", "lottery", *range(1, 900)),
        ("SADD", "app:ratings", *range(1, 900)),
        *cached(f"order:{n}" for n in range(1, 300)),
        *cached(f"app:{n}" for n in range(1, 200)),
        ("SADD", "holidays", *days),
        *cached(f"report:{day}" for day in days[::5]),
        ("SADD", "stopwords", *words),
        *cached([*words[::4], *(f"search:{word}" for word in words[::3])]),
        ("SADD", "session:seen", *users),
        *[("SADD", f"team:{n % 20}", each) for n, each in enumerate(users)],
        *[("HSET", f"user:{each}", "name", "x") for each in users],
        *cached(f"session:{each}" for each in users[::5]),
        ("SADD", "newsletter:subscribers", *guests),
        ("ZADD", "leaderboard", *(word for each in guests for word in (1, each))),
        *cached(f"cart:{each}" for each in guests[::5]),
        *[
            ("SADD", f"fan:{n % 40}:{name}", n)
            for n in range(9000, 9400)
            for name in ("muted", "pals")
        ],
        *cached(f"fan:{n}" for n in range(9000, 9400, 4)),
        ("SADD", "account:banned", *(uid(n, "a") for n in range(100))),
        *cached(f"account:{uid(n, 'a')}" for n in range(90, 400)),
        ("SADD", "product:featured", *range(5000, 5200)),
        *cached(f"product:{n}" for n in range(5150, 6000)),
        ("SADD", "healthy:index", *(f"healthy:{sha(n)}" for n in range(500))),
        *cached(f"healthy:{sha(n)}" for n in range(30, 500)),
        *[
            ("SADD", f"spring:session:index:name:u{n}", b"\xac\xed\0\5t\0$" + uid(n).encode())
            for n in range(100)
        ],
        *cached(f"spring:session:sessions:{uid(n)}" for n in range(50)),
    ]


def test_every_layout_is_found_among_innocent_families(deployment):
    def ids(salt, make=sha):
        return [make(n, salt) for n in range(600)]

    tables = "shop_item", "auth_user", "blog_post"
    laravel = ("posts", "people", "menu")
    deployment.pipe(
        [
            *innocents(),
            *magento(),
            *spring_data("people", [uid(n, "p") for n in range(400)]),
            *spring_data("ticket", list(range(1, 401))),
            *layout(
                lambda n: f"conj:{tables[n % 3]}:id={n % 90}", str, [f"q:{x}" for x in ids("q")]
            ),
            *layout(
                lambda n: f"shop:\1tags\1t{n % 7}", str, [f"shop:page-{n}" for n in range(600)]
            ),
            *layout(
                lambda n: f"lara_cache_tag:{laravel[n % 3]}:entries",
                "lara_cache_{}".format,
                [f"{sha(n % 3)}:item{n}" for n in range(600)],
                add=("ZADD", 1),
            ),
            *layout(
                lambda n: f"doc-body-by-color:{n % 31}", "doc:{{{}}}:body".format, ids("d", uid)
            ),
            *layout(lambda n: "jobs:pending", "job:{}:data".format, range(70_000, 70_600)),
            *layout(lambda n: "blob-index", "blob{}".format, ids("b")),
        ]
    )
    found = find(deployment)
    assert rules(found) == {
        ("zc:ti:*", "zc:k:{member}"),
        ("zc:ids", "zc:k:{member}"),
        ("people", "people:{member}"),
        ("people:*:*", "people:{member}"),
        ("ticket", "ticket:{member}"),
        ("ticket:*:*", "ticket:{member}"),
        ("conj:*:id=*", "{member}"),
        ("shop:?tags?t*", "{member}"),
        ("lara_cache_tag:*:entries", "lara_cache_{member}"),
        ("doc-body-by-color:*", "doc:{{member}}:body"),
        ("jobs:pending", "job:{member}:data"),
        ("blob-index", "blob{member}"),
    }
    assert found.complete
    for leak in found.leaks:
        assert leak.dead / leak.members == pytest.approx(0.9, abs=0.05)
        assert leak.bytes > 0
        if leak.match in ("people:*:*", "ticket:*:*"):
            assert leak.exclude == (leak.match[:-1] + "idx",)


@pytest.mark.parametrize(
    ("index", "key", "make"),
    [
        ("segment:{}", "cart:{}", uid),
        ("tag:{}", "cart:{}", sha),
        ("team:{}:users", "cart:user:{}", uid),
        ("followers:{}", "{}", uid),
        ("user:followers:{}", "user:{}", uid),
        ("user_friends:{}", "user:{}", uid),
        ("newsletter:{}", "{}", "reader{}@example.com".format),
        ("visited:{}", "{}", "https://example.com/{}".format),
        ("banned:{}", "{}", "2001:db8::{:x}".format),
    ],
)
def test_a_list_of_things_is_no_index_of_what_some_of_them_have(server, index, key, make):
    server.pipe(layout(lambda n: index.format(n % 30), key.format, map(make, range(600))))
    assert not find(server).leaks


def test_a_registry_of_queues_does_not_leak_when_they_are_empty(server):
    names = [f"work:queue:{n}" for n in range(100)]
    server.pipe([("SADD", "work:queues", *names), *(("RPUSH", each, "x") for each in names[:10])])
    assert not find(server).leaks
    server.pipe([("SET", each, "x") for each in names[:10]])
    assert rules(find(server)) == {("work:queues", "{member}")}


def test_an_index_that_says_it_lists_keys_needs_no_namespace_in_them(server):
    server.pipe(layout(lambda n: "all-keys", str, map(sha, range(300))))
    assert rules(find(server)) == {("all-keys", "{member}")}


def test_numeric_indexes_are_found_when_few_of_them_are_sampled(server, monkeypatch):
    """The id 30 resolves against the index `ticket:age:30`, which is not in the sample."""
    monkeypatch.setattr("ffscan._jobs.prune.leaks.search._INDEXES_OF_A_FAMILY", 15)
    server.pipe(spring_data("ticket", list(range(1, 401))))
    assert ("ticket:*:*", "ticket:{member}") in rules(find(server))


def test_a_huge_index_with_hardly_a_live_member_is_found(server):
    for start in range(0, 200_000, 10_000):
        server.call("SADD", "all", *(f"page:{n}" for n in range(start, start + 10_000)))
    server.pipe(cached(["page:77", "page:123456"]))
    (leak,) = find(server).leaks
    assert (leak.match, leak.target, leak.members) == ("all", "{member}", 200_000)
    assert leak.live_example in (b"page:77", b"page:123456")


def test_a_sorted_set_is_sampled_beyond_its_oldest_members(server):
    server.call("ZADD", "recent", *(word for n in range(30_000) for word in (n, f"page:{n}")))
    server.pipe(cached(f"page:{n}" for n in range(15_000, 30_000)))
    (leak,) = find(server).leaks
    assert leak.dead == pytest.approx(15_000, rel=0.1)


def test_very_many_small_indexes_are_estimated_from_a_sample(server):
    ids = (f"q:{sha(n)}" for n in range(20_000))
    server.pipe(layout(lambda n: f"conj:post:id={n // 2}", str, ids, live_every=100))
    (leak,) = find(server).leaks
    assert leak.indexes == 10_000
    assert leak.dead == pytest.approx(19_800, rel=0.1)


def test_an_index_that_names_two_families_is_not_pruned_by_one(server):
    ids = [sha(n) for n in range(500)]
    server.pipe([("SADD", "tag:all", *ids), *cached(f"tag:k:{each}" for each in ids[:100])])
    assert find(server).leaks
    server.pipe(cached(f"video:{each}" for each in ids[100:110]))
    assert not find(server).leaks


def test_a_selection_narrows_the_indexes_and_not_their_keys(server):
    server.pipe(magento())
    (leak,) = find(server, match="zc:ti:69d_[CM]*", exclude="*X").leaks
    assert (leak.match, leak.exclude, leak.members) == ("zc:ti:69d_[CM]*", ("*X",), 400)
    with pytest.raises(ffscan.ConfigError, match="no index"):
        find(server, type="list")


def test_the_printed_commands_mend_every_database_and_spare_other_sets(server):
    ids = [uid(n) for n in range(100)]
    server.pipe([("SELECT", 3), *spring_data("people", ids), ("SELECT", 0), *innocents()])
    looked = cli("prune", server.url, "--format", "jsonl")
    assert looked.returncode == 3, looked.stderr
    assert "databases 0, 3" in looked.stderr
    for line in looked.stdout.splitlines():
        command = json.loads(line)["command"].replace("ffscan", f"{sys.executable} -m ffscan", 1)
        subprocess.run(["bash", "-c", f"{command} --yes --grace 0.1"], check=True)
    left = server.pipe(
        [("SELECT", 3), ("SCARD", "people"), ("SCARD", f"people:{ids[1]}:idx"), ("SELECT", 0)]
    )
    assert left[1:3] == [10, 2]
    again = cli("prune", server.url)
    assert (again.returncode, again.stdout) == (0, "")


def test_the_table_has_no_password_and_nothing_is_written(server):
    server.pipe(magento())
    server.call("ACL", "SETUSER", "reader", "on", ">hush", "~*", "+@all", "-@write")
    looked = cli("prune", f"redis://reader:hush@127.0.0.1:{server.port}")
    server.call("ACL", "DELUSER", "reader")
    assert looked.returncode == 3, looked.stderr
    assert "hush" not in looked.stdout + looked.stderr
    assert (
        f"ffscan prune redis://reader@127.0.0.1:{server.port}/0 --match 'zc:ti:*' --type set "
        "--target 'zc:k:{member}'\n"
    ) in looked.stdout


def test_a_search_that_cannot_list_the_databases_is_not_clean(server):
    server.call("ACL", "SETUSER", "blind", "on", ">x", "~*", "+@all", "-info")
    looked = cli("prune", f"redis://blind:x@127.0.0.1:{server.port}")
    server.call("ACL", "DELUSER", "blind")
    assert looked.returncode == 3
    assert "grant +info" in looked.stderr


def test_no_idle_time_changes(server):
    server.pipe([("SADD", "all", *(f"page:{n}" for n in range(100))), *cached(["page:1"])])
    for key in "all", "page:1":
        server.call("RESTORE", key, 0, server.call("DUMP", key), "REPLACE", "IDLETIME", 5000)
    assert find(server).leaks
    assert server.call("OBJECT", "IDLETIME", "page:1") >= 5000
    has_no_touch = b"client|no-touch" in server.call("ACL", "CAT", "connection")
    assert (server.call("OBJECT", "IDLETIME", "all") >= 5000) == has_no_touch


def test_stats_mentions_prune_when_sets_take_much_of_the_memory(server):
    server.pipe(cached(f"page:{n}" for n in range(100)))
    assert "ffscan prune" not in cli("stats", server.url).stdout
    server.call("SADD", "all", *(sha(n) for n in range(30_000)))
    assert "ffscan prune" in cli("stats", server.url).stdout
    assert "ffscan prune" in cli("stats", server.url, "--format", "html").stdout
