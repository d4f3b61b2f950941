"""Telling from an error that code for one event loop has been run on the other."""

from collections.abc import Iterator

# Neither library has a class of error for it.
_ASYNCIO_ON_TRIO = "no running event loop", "no current event loop", "unrecognized yield message"
_TRIO_ON_ASYNCIO = "must be called from async context", "Task got bad yield"


def needs_asyncio(error: BaseException) -> bool:
    return _says(error, _ASYNCIO_ON_TRIO)


def needs_trio(error: BaseException) -> bool:
    return _says(error, _TRIO_ON_ASYNCIO)


def _says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return any(
        type(each) in (RuntimeError, TypeError) and phrase in str(each)
        for each in _with_causes(error, set())
        for phrase in phrases
    )


def _with_causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """A library may have wrapped the error in one of its own, or in a group."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for each in (error.__cause__, *members):
        yield from _with_causes(each, seen)
