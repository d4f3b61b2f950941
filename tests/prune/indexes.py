"""Indexes that leak, for the tests of mending. The key of a member `m` is `k:m`."""

import ffscan
from tests.support.servers import everywhere

ADD = {
    "set": lambda index, member: ("SADD", index, member),
    "zset": lambda index, member: ("ZADD", index, 1.5, member),
    "hash": lambda index, member: ("HSET", index, member, "value"),
}
_READ = {"set": ["SMEMBERS"], "zset": ["ZRANGE", 0, -1], "hash": ["HKEYS"]}


def leak(deployment, sizes, type="set"):
    """Makes indexes of these sizes, in which every fifth member is live. Returns those."""
    members = {
        index: [f"{index}/{n}".encode() for n in range(size)] for index, size in sizes.items()
    }
    live = {index: set(each[::5]) for index, each in members.items()}
    deployment.pipe(ADD[type](index, member) for index in members for member in members[index])
    deployment.pipe(("SET", b"k:" + member, 1) for each in live.values() for member in each)
    return live


def members_of(deployment, indexes, type="set"):
    name, *arguments = _READ[type]
    replies = deployment.pipe((name, index, *arguments) for index in indexes)
    return dict(zip(indexes, map(set, replies), strict=True))


def leftovers(deployment):
    return [key for keys in everywhere(deployment, "KEYS", "ffscan:*") for key in keys]


async def prune(deployment, **arguments):
    usual = {"match": "tag:*", "target": "k:{member}", "grace": 0}
    async with ffscan.connect(deployment.url) as client:
        return await ffscan.prune_members(client, **usual | arguments)
