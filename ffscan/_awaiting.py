"""Noticing the calls that a handler has made and never awaited, and that so did nothing."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

import trio

_Coroutine = Coroutine[Any, Any, Any]
_Method = TypeVar("_Method", bound=Callable[..., _Coroutine])


class Calls:
    """The calls that one handler has made, in any of its tasks and threads."""

    def __init__(self) -> None:
        self.cancellation: BaseException | None = None
        """If its thread was abandoned, what its further calls through Trio raise."""
        self._made: list[_Coroutine] = []

    def add(self, call: _Coroutine) -> None:
        self._made.append(call)
        if len(self._made) % 1024 == 0:  # A handler may make millions.
            self._made = self.unawaited()

    def unawaited(self) -> list[_Coroutine]:
        made = self._made
        return [each for each in made if inspect.getcoroutinestate(each) == inspect.CORO_CREATED]


CALLS = contextvars.ContextVar[Calls | None]("the calls of the handler at hand", default=None)


def must_be_awaited(method: _Method) -> _Method:
    """Mark an async function or method. A handler that calls it and never awaits it has failed."""
    return cast("_Method", _Watched(method))


class _Watched:
    """Outside a handler it gives the method itself, which mocks and `inspect` know to be async."""

    def __init__(self, method: Callable[..., _Coroutine]) -> None:
        self.__wrapped__ = method
        functools.update_wrapper(self, method, updated=())

    # Tools that look into the class itself, such as `mock.create_autospec`, must find a function.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **options: Any) -> _Coroutine:
        return _note(self.__wrapped__, *args, **options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = self.__wrapped__.__get__(instance, owner)
        if instance is None or CALLS.get() is None:
            return method
        return functools.partial(_note, method)


def _note(method: Callable[..., _Coroutine], /, *args: Any, **options: Any) -> _Coroutine:
    calls = CALLS.get()
    if calls is None:
        return method(*args, **options)
    if calls.cancellation and trio.lowlevel.in_trio_run():
        raise calls.cancellation
    call = method(*args, **options)
    calls.add(call)
    return call
