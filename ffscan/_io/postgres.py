"""A few psycopg connections, worked from threads."""

import contextlib
import functools
import os
import re
import selectors
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs
import psycopg
import trio
from psycopg.conninfo import conninfo_to_dict

from ffscan._errors import AccessError, ConfigError, Error, NodeError, ServerError
from ffscan._io.credentials import PASSWORD_VARIABLE, Access, Credentials
from ffscan._io.endpoint import split_userinfo
from ffscan._io.faults import LOST, UNREACHABLE
from ffscan._tasks import in_thread
from ffscan._text import printable

T = TypeVar("T")
Query = Callable[[str, Mapping[str, Any]], list[tuple[Any, ...]]]
"""Runs one statement with bound parameters, and returns its rows if it has any."""

_POOL_SIZE = 4
_TIMEOUT = 15.0
# The lock timeout is shorter than the default deadlock_timeout, so that nobody else is ever the
# victim. The next two free our locks if this process freezes. And a row that a security policy
# hides must be an error, or it would pass for absent.
_BEGIN = """
    BEGIN ISOLATION LEVEL READ COMMITTED {};
    SET LOCAL lock_timeout = '500ms';
    SET LOCAL statement_timeout = '10s';
    SET LOCAL idle_in_transaction_session_timeout = '10s';
    SET LOCAL row_security = off;
    SET LOCAL jit = off
"""
_LOCK_TIMEOUT = "55P03"
_OUTAGES = LOST, UNREACHABLE, _LOCK_TIMEOUT, "57014"
# Classes of SQLSTATE that say nothing about any row: connection, transaction state, resources,
# operator intervention, system errors, and a schema that is not the expected one.
_NODE_FAULTS = ("08", "25", "3D", "3F", "42", "53", "57", "58", "XX")
_LOGIN_FAULTS = {
    "password|authentication|pg_hba|role .* does not exist": (
        f"it refuses this user or password; check the URL, {PASSWORD_VARIABLE} and pg_hba.conf"
    ),
    "database .* does not exist": "it has no such database; check the name in the URL",
    "permission denied": "it denies this user the database; grant CONNECT",
    "certificate|SSL, but": "TLS failed; check sslmode, sslrootcert, sslcert and sslkey",
    "invalid .* value|invalid port|bad value": "a URL option has a wrong value; see libpq's manual",
}


@attrs.frozen
class PostgresEndpoint:
    name: str
    options: Mapping[str, Any] = attrs.field(repr=False)
    credentials: Credentials


def parse_postgres(url: str, access: Access) -> PostgresEndpoint:
    """libpq's own messages quote the URL, so none is passed on."""
    if access.get("address_map"):
        raise ConfigError(
            "address_map is for clusters; with PostgreSQL, put the address in the URL"
        )
    rest = url.strip().partition("://")[2]
    if "@" in split_userinfo(rest)[0]:
        raise ConfigError("the URL has a stray @; in a user name or password, write it as %40")
    try:
        options = conninfo_to_dict(f"postgresql://{rest}")
    except (psycopg.Error, UnicodeError):
        options = None
    if options is None or not re.fullmatch("[0-9,]*", str(options.get("port", ""))):
        raise ConfigError(
            "the URL has an unknown option or a malformed part; "
            "write it as postgresql://user@host:5432/database?sslmode=require"
        )
    in_url = str(options.pop("password", "")).encode()
    name = f"PostgreSQL at {options.get('host', 'its default host')}:{options.get('port', 5432)}"
    options = {
        "connect_timeout": 3,
        "application_name": "ffscan",
        **options,
        "client_encoding": "UTF8",
    }
    return PostgresEndpoint(printable(name), options, Credentials.choose(None, in_url, access))


class Database:
    def __init__(self, endpoint: PostgresEndpoint) -> None:
        self._endpoint = endpoint
        self._idle: list[_Session] = []
        self._room = trio.Semaphore(_POOL_SIZE)
        self._outage: NodeError | None = None

    async def read(self, sql: str, parameters: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        return await self.transact(lambda query: query(sql, parameters), writes=False)

    async def transact(self, steps: Callable[[Query], T], *, writes: bool) -> T:
        """Run `steps` in a thread and in one transaction, which commits unless they raise.

        Cancelling cancels the running query and hangs up. A commit may still go through.
        """

        def enclosed(query: Query) -> T:
            query(_BEGIN.format("" if writes else "READ ONLY"), {})
            try:
                result = steps(query)
            except ServerError as error:
                if not isinstance(error, NodeError):
                    query("ROLLBACK", {})
                raise
            query("COMMIT", {})
            return result

        earlier = self._outage
        async with self._room:
            # Those in the queue would only wait out the same timeout, four at a time.
            if self._outage and self._outage is not earlier:
                raise self._outage.with_traceback(None)
            try:
                return await self._in_session(enclosed)
            except NodeError as error:
                if error.code in _OUTAGES:
                    self._outage = error
                raise

    async def _in_session(self, steps: Callable[[Query], T]) -> T:
        session = self._idle.pop() if self._idle else _Session(self._endpoint)
        reusable = False
        try:
            with trio.move_on_after(_TIMEOUT):
                result = await session.run(steps)
                reusable = True
                return result
        except ServerError as error:
            reusable = not isinstance(error, NodeError)
            raise
        finally:
            if reusable:
                self._idle.append(session)
            else:
                session.abandon()
        name = self._endpoint.name
        raise NodeError(
            f"{name} did not answer in {_TIMEOUT:g} s; check its load", code=LOST, node=name
        )

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


class _Session:
    def __init__(self, endpoint: PostgresEndpoint) -> None:
        self._endpoint = endpoint
        self._connection: psycopg.Connection[Any] | None = None
        self._guard = threading.Lock()  # so that a connection is not closed while it is interrupted
        self._working = self._abandoned = False

    async def run(self, steps: Callable[[Query], T]) -> T:
        # Asking the server to cancel blocks, so that takes a thread too.
        interrupt = threading.Thread(target=self._interrupt, daemon=True).start
        return await in_thread(functools.partial(self._run, steps), interrupt=interrupt, grace=1)

    def abandon(self) -> None:
        """Close the connection, now or when its thread ends."""
        self._abandoned = True
        if not self._working:
            with self._guard:
                self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _interrupt(self) -> None:
        self._abandoned = True
        with self._guard, contextlib.suppress(psycopg.Error, OSError):
            if self._connection:
                with contextlib.suppress(psycopg.Error):
                    self._connection.cancel_safe(timeout=0.4)
                with socket.socket(fileno=os.dup(self._connection.fileno())) as twin:
                    twin.shutdown(socket.SHUT_RDWR)

    def _run(self, steps: Callable[[Query], T]) -> T:
        with self._guard:
            self._working = True
        try:
            if self._connection is None or _has_hung_up(self._connection):
                self.close()
                self._connection = self._connect()
            return steps(self._query)
        finally:
            with self._guard:
                self._working = False
                if self._abandoned:
                    self.close()

    def _connect(self) -> psycopg.Connection[Any]:
        name, secrets = self._endpoint.name, self._endpoint.credentials.get_credentials()
        login = dict(zip(("password", "user"), map(os.fsdecode, reversed(secrets)), strict=False))
        try:
            # A prepared statement's generic plan would lock all 256 partitions of each table.
            return psycopg.connect(
                autocommit=True, prepare_threshold=None, **{**self._endpoint.options, **login}
            )
        except psycopg.Error as error:
            text = str(error)
        except UnicodeError:
            text = "the password is not UTF-8"
        for sign, problem in _LOGIN_FAULTS.items():
            if re.search(sign, text):
                raise AccessError(f"cannot use {name}: {problem}", code=UNREACHABLE, node=name)
        reason = printable(text.partition("\n")[0].rpartition(": ")[2].strip())
        raise NodeError(
            f"cannot reach {name}: {reason}; check the address, and that it is running",
            code=UNREACHABLE,
            node=name,
        )

    def _query(self, sql: str, parameters: Mapping[str, Any]) -> list[tuple[Any, ...]]:
        assert self._connection
        if self._abandoned:
            raise NodeError("cancelled")
        try:
            cursor = self._connection.execute(sql.encode(), parameters or None)
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            failure = _translate(self._endpoint.name, error)
        raise failure  # Out here it is not chained to a detail line, which may quote a whole row.


def _has_hung_up(connection: psycopg.Connection[Any]) -> bool:
    """An idle connection has something to read only if the server has ended it."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        return bool(selector.select(0))


def _translate(name: str, error: psycopg.Error) -> Error:
    code = error.sqlstate or LOST
    message = printable(error.diag.message_primary or "the connection was lost")
    if code == "42501":
        cure = (
            "give this user BYPASSRLS" if "row-level" in message else "grant this user that access"
        )
        return AccessError(f"{name}: {message}; {cure}", code=code, node=name)
    if code == _LOCK_TIMEOUT and " tuple " not in (error.diag.context or ""):
        return NodeError(
            f"{name}: a table is locked; wait for whatever holds it", code=code, node=name
        )
    if code == LOST or code.startswith(_NODE_FAULTS):
        return NodeError(f"{name}: {message}", code=code, node=name)
    return ServerError(message, code=code)
