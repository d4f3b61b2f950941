"""A small shop's keys. `stats-4b0e76f.json` is what that release reported of them, with --top 5."""

from pathlib import Path

OLD_REPORT = Path(__file__).with_name("stats-4b0e76f.json")
HOSTILE = [
    b"<script>window.hacked=true</script>",
    b'"><img src=x onerror="window.hacked=true">',
    b"</style></title>{{ oops }}&amp;",
    b'it\'s "quoted" \\ [x]? $(echo)',
    b" padded ",
    b"line\nbreak\xff",
    "caf\u00e9\u202e\x7f".encode(),
    b"long-name-" * 11,
    b"",
]


def stock(deployment):
    deployment.pipe(
        [
            *(("SET", f"session:{n}", "x" * 900, "EX", 1800) for n in range(300)),
            *(("SET", f"product:v1:{n}", "x" * 800) for n in range(100)),
            *(("SET", f"product:v2:{n}", "x" * 800, "EX", 7200) for n in range(100)),
            *(("HSET", f"user:{n}:cart", "item", "x" * 500) for n in range(100)),
            *(("SET", f"2fa:{n}", "x" * 400, "EX", 600) for n in range(100)),
            *(("SET", f"promo:{n}", "x" * 300) for n in range(100)),
            *(("SET", f"lock:{n}", 1, "EX", 600) for n in range(50)),
            *(("SET", f"mail:{n}", 1) for n in range(40)),
        ]
    )
