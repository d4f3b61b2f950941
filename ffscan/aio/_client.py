"""The client for asyncio, and the wrappers that carry a call with it over to Trio."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, TypeVar, Unpack, cast

from ffscan._awaiting import must_be_awaited
from ffscan._bridge import Bridge
from ffscan._errors import ConfigError
from ffscan._io import client as trio_client
from ffscan._io.credentials import Access
from ffscan.aio._crossing import (
    Block,
    BridgedPages,
    Home,
    enter_bridge,
    enter_on_trio,
    on_trio,
)

_Scan = contextlib.AbstractAsyncContextManager[AsyncIterator[Any]]
_Function = TypeVar("_Function", bound=Callable[..., object])
_Call = TypeVar("_Call", bound=Callable[..., Coroutine[Any, Any, Any]])
_OpenScan = TypeVar("_OpenScan", bound=Callable[..., _Scan])


def bridged(function: _Call) -> _Call:
    """For asyncio, an async function of Trio's whose first argument is a client."""

    async def call(client: trio_client.Client, *args: Any, **options: Any) -> Any:
        bridge, real = far_side_of(client)
        # The caller's code must not run on Trio's thread, and a generator is such code.
        listed: Any = [list(each) if isinstance(each, Iterator) else each for each in args]
        for name, value in options.items():
            if isinstance(value, Iterator):
                options[name] = list(value)
            elif name.startswith("on_") and callable(value):
                options[name] = functools.partial(Home().call, value)
        return await on_trio(bridge, lambda: function(real, *listed, **options))

    return _named_after(function, call)


def bridged_with_other(function: _Call) -> _Call:
    """Like `bridged`, for a function whose second argument is a client too.

    Each client has a Trio run of its own, so the second gets a twin on the run of the first.
    """

    async def with_twin(client: trio_client.Client, other: object, **options: Any) -> Any:
        _, real = far_side_of(other)
        parts = real.parts
        twin = trio_client.open_client(
            parts.nodes.endpoint, parts.patience, parts.transport, like=real
        )
        async with twin as second:
            return await function(client, second, **options)

    return _named_after(function, bridged(with_twin))


def bridged_scan(function: _OpenScan) -> _OpenScan:
    """For asyncio, a function of Trio's that opens a scan with a client."""

    def open_scan(client: trio_client.Client, *args: Any, **options: Any) -> _Scan:
        bridge, real = far_side_of(client)

        async def enter(stack: contextlib.AsyncExitStack) -> AsyncIterator[Any]:
            pages = await enter_on_trio(stack, bridge, lambda: function(real, *args, **options))
            return await stack.enter_async_context(contextlib.aclosing(BridgedPages(bridge, pages)))

        return Block(enter)

    return _named_after(function, open_scan)


def _named_after(function: _Function, wrapper: Callable[..., object]) -> _Function:
    """The wrapper, with the function's name, type and help."""
    functools.update_wrapper(wrapper, function)
    wrapper.__module__ = "ffscan.aio"
    wrapper.__doc__ = (function.__doc__ or "").replace("`ffscan.connect`", "`ffscan.aio.connect`")
    return cast("_Function", wrapper)


class Client(trio_client.Client):
    """`ffscan.Client` for asyncio. Get one from `ffscan.aio.connect` or a handler's `ctx`."""

    def __init__(self, bridge: Bridge, real: trio_client.Client) -> None:
        parts = real.parts._replace(carry=lambda work: on_trio(bridge, lambda: work(real)))
        super().__init__(parts)
        self.far_side = bridge, real

    execute = must_be_awaited(bridged(trio_client.Client.execute))
    pipeline = must_be_awaited(bridged(trio_client.Client.pipeline))
    batch = must_be_awaited(bridged(trio_client.Client.batch))
    eval = must_be_awaited(bridged(trio_client.Client.eval))
    eval_many = must_be_awaited(bridged(trio_client.Client.eval_many))


def far_side_of(client: object) -> tuple[Bridge, trio_client.Client]:
    if not isinstance(client, Client):
        raise ConfigError("client must come from ffscan.aio.connect or from a handler's context")
    return client.far_side


def connect(url: str, **access: Unpack[Access]) -> contextlib.AbstractAsyncContextManager[Client]:
    """`ffscan.connect` for asyncio. The client has threads, which end with the block."""
    return bridged_client(lambda: trio_client.connect(url, **access))


def bridged_client(
    opening: Callable[[], contextlib.AbstractAsyncContextManager[trio_client.Client]],
) -> contextlib.AbstractAsyncContextManager[Client]:
    """For asyncio, the client that `opening()` gives on Trio."""

    async def enter(stack: contextlib.AsyncExitStack) -> Client:
        bridge = await enter_bridge(stack)
        real = await enter_on_trio(stack, bridge, opening)
        return Client(bridge, real)

    return Block(enter)
