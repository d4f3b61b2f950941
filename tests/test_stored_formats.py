"""What a release has stored opens whole in every later one. Add samples here; never change one."""

import ffscan
from ffscan._cli.checkpoint import Checkpoint
from ffscan._cli.job import Job
from ffscan.state import KeyFilter, ScanState, Slots, SlotSet
from ffscan.state._model import Origin

TOKEN_1 = (
    "ffs1.nj1RPqy_eJyLViotTi2yiik1MEhL01LSUcpILM5Q0olWSsMFgGoMDUgG5OmiIgA6wGigHYAzTKlpTaxOdLRSniHQu"
    "gIgYUwnW3WUDAzM0byYTKmZUH_kGQE9VVJUmgoSMAJ5DCRgDuQZUmwJsnWmwCRiCU4olqZKsbFQOyEWg0kDZBfFxgIAqzu"
    "3ww"
)
TOKEN_2 = (
    "ffs2.bNGayo3keJzt2CEOgDAQRNG7rCQjSoLiKs0KRKsKaaC9PwbDCSr6X_KvMGKitbPui-nqpShaBgA"
    "A0wkApjV6fwCMY7LwyxVd7e5J-ShP-n6CVZv7CxuUmO8"
)
JOB_CHECKPOINT_1 = (
    '{"ffscan_checkpoint": 1, "command": "expire", "terms": {"no_ttl": true, "idle_for": 60.0, '
    f'"larger_than": 1000, "ttl": 5.0}}, "counters": {{"changed": 7}}, "token": "{TOKEN_2}"}}\n'
)
BACKUP_1 = bytes.fromhex(
    "66667363616e206261636b75700a00010000000000000007000000000000006b139e540f000000000000000700"
    "0000000000002fec5eb742f8eac0f9010000000000000001000000000000001d6b404c000000000000428d1a94"
    "a200000000c00a0900be6d06895a28000a"
)
CONFIG_1 = """
url = "redis://host"
password_file = "password"
partitions = 8
tag_prefix = "p"
timeout = "1m"
dry_run = true
shard = "1/2"
namespace = "acme"
instance_tag = "app=blue"
log_format = "json"
metrics_host = "127.0.0.1"
metrics_port = 9464
address_map = { "a:1" = "b:2" }
scanners = [
  { kind = "suspension_timeout", interval = "500ms", via = "script", rate = 5, name = "s" },
  {kind = "index_reconciler", lanes = ["a"], repair = true, max_repairs = 3, scan_keyspace = true},
]
"""


def test_a_token_and_a_checkpoint_of_version_1(tmp_path):
    shard, span = frozenset({"n1", "n2"}), SlotSet.span
    (tmp_path / "checkpoint").write_text(TOKEN_1 + "\n")
    checkpoint = Checkpoint(tmp_path / "checkpoint", None, Job("scan"), ScanState)
    assert checkpoint.load() == ScanState.from_token(TOKEN_1)
    assert ScanState.from_token(TOKEN_1) == ScanState(
        filter=KeyFilter(b"user:\xff*", "hash"),
        slots=Slots(span(0, 100), span(200, 201)),
        passes=(),  # Its one pass took slot order on trust, so it is begun again.
        dropped=span(500, 501),
        oversized=span(501, 502),
        replica_slots=span(300, 400),
        survey_due=True,
        origin=Origin(cluster=True, db=0, ids=shard),
    )


def test_a_config_file_of_the_first_release(tmp_path):
    (tmp_path / "password").write_text("x")
    (tmp_path / "ffscan.toml").write_text(CONFIG_1)
    tenant = {"namespace": "acme", "instance_tag": ("app", "blue")}
    assert ffscan.load_config(tmp_path / "ffscan.toml") == ffscan.Config(
        "redis://host",
        password_file=tmp_path / "password",
        partitions=8,
        tag_prefix="p",
        timeout=60,
        dry_run=True,
        shard=(1, 2),
        address_map={"a:1": "b:2"},
        scanners=[
            ffscan.SuspensionTimeoutScanner(interval=0.5, via="script", rate=5, name="s", **tenant),
            ffscan.IndexReconciler(
                lanes=["a"], repair=True, max_repairs=3, scan_keyspace=True, **tenant
            ),
        ],
    )


def test_a_token_of_version_2():
    assert ScanState.from_token(TOKEN_2) == ScanState(
        filter=KeyFilter(b"tmp:*"),
        slots=Slots(SlotSet.span(0, 4096) | SlotSet.span(8192, 16384)),
        shard=(1, 4),
    )


def test_a_checkpoint_of_a_job_of_version_1(tmp_path):
    (tmp_path / "checkpoint").write_text(JOB_CHECKPOINT_1)
    where = ffscan.Where(no_ttl=True, idle_for=60, larger_than=1000)
    checkpoint = Checkpoint(
        tmp_path / "checkpoint", None, Job("expire", where, (1, 4), {"ttl": 5}), ScanState
    )
    assert checkpoint.load() == ScanState.from_token(TOKEN_2)
    assert checkpoint.counters == {"changed": 7}


async def test_a_backup_of_version_1_is_restored(server, tmp_path):
    (tmp_path / "backup").write_bytes(BACKUP_1)
    async with ffscan.connect(server.url) as client:
        assert await ffscan.restore_keys(client, tmp_path / "backup") == ffscan.Restored(restored=1)
    assert (server.call("GET", "k"), server.call("TTL", "k") > 10**9) == (b"10", True)
