"""A whole keyspace as `{key: {"type": ..., "value": ...}}`, and recorded cases in that shape."""

import json
import os
from pathlib import Path

RECORDED = os.environ.get("FFSCAN_RECORDED_CASES")
"""A folder of FlowFabric's recorded results. Their tests exist only when it is given."""


def recorded(pattern):
    paths = sorted(Path(RECORDED).glob(pattern)) if RECORDED else []
    assert paths or not RECORDED, f"{RECORDED} has no {pattern}"
    return {path.stem: json.loads(path.read_text()) for path in paths}


def flat(pairs):
    return [part for pair in pairs for part in pair]


def load(deployment, keyspace):
    commands = []
    for key, each in keyspace.items():
        match each["type"], each["value"]:
            case "hash", fields:
                commands.append(("HSET", key, *flat(fields.items())))
            case "zset", scores:
                commands.append(("ZADD", key, *flat((s, m) for m, s in scores.items())))
            case "set", members:
                commands.append(("SADD", key, *members))
            case "string", text:
                commands.append(("SET", key, text))
            case "stream", entries:
                commands += [("XADD", key, id, *flat(fields.items())) for id, fields in entries]
    deployment.pipe(commands)


def _text(reply):
    return [_text(each) for each in reply] if isinstance(reply, list) else reply.decode()


def _pairs(items, convert=str):
    return dict(zip(items[::2], map(convert, items[1::2]), strict=True))


_READERS = {
    "hash": (["HGETALL"], _pairs),
    "zset": (["ZRANGE", 0, -1, "WITHSCORES"], lambda items: _pairs(items, float)),
    "set": (["SMEMBERS"], sorted),
    "string": (["GET"], str),
    "stream": (["XRANGE", "-", "+"], lambda entries: [[id, _pairs(f)] for id, f in entries]),
}


def dump(deployment):
    keyspace = {}
    for server in deployment.primaries:
        keys = _text(server.call("KEYS", "*"))
        for key, type in zip(keys, _text(server.pipe(("TYPE", key) for key in keys)), strict=True):
            (name, *arguments), convert = _READERS[type]
            keyspace[key] = {
                "type": type,
                "value": convert(_text(server.call(name, key, *arguments))),
            }
    return keyspace
