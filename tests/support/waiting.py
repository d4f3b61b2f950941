"""Waiting for a condition: `wait_until(condition)`, or `await eventually(condition)` in Trio.

Both poll until the condition returns something true, return that, and raise after `timeout`.
"""

import trio

from ffscan._demo.servers import wait_until

__all__ = ["eventually", "wait_until"]


async def eventually(condition, what="", *, timeout=30):
    deadline = trio.current_time() + timeout
    while not (result := condition()):
        assert trio.current_time() < deadline, f"waited in vain for {what or condition}"
        await trio.sleep(0.01)
    return result
