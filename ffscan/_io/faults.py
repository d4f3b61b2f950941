"""Turning what went wrong into errors that say whose fault it is, and what to do about it."""

import copy
import re
import socket
import ssl
from typing import TypeVar

import hiredis
import redis

from ffscan._errors import AccessError, Error, NodeError, ServerError
from ffscan._io.credentials import PASSWORD_VARIABLE, SENTINEL_PASSWORD_VARIABLE, Credentials
from ffscan._io.endpoint import Endpoint
from ffscan._text import printable
from ffscan.state import ALL_SLOTS

E = TypeVar("E", bound=NodeError)

UNREACHABLE = "UNREACHABLE"
"""The code of an error for commands that were never sent."""
LOST = "LOST"
"""The code of an error for commands that were sent and may have run."""

_PASSING = {
    "MOVED": "the cluster's nodes disagree about a slot",
    "ASK": "the cluster's nodes disagree about a slot",
    "TRYAGAIN": "wait for the slot's migration to finish",
    "CLUSTERDOWN": "wait for the failover, or assign every slot",
    "LOADING": "wait until it has loaded",
    "BUSY": "wait for the script, or kill it",
    "MASTERDOWN": "restore its link to its primary",
    "READONLY": "connect to the primary",
    "NOREPLICAS": "bring its replicas back, or lower min-replicas-to-write",
}
_LASTING = {
    "OOM": "free some memory or raise maxmemory",
    "MISCONF": "see the server's log",
}
RETRYABLE = frozenset({UNREACHABLE, *_PASSING})
"""Codes of refusals that tend to go away. They prove that nothing ran, except from a script."""

_WRAPPERS = (redis.ConnectionError, redis.TimeoutError)
"""What redis-py raises in place of a socket's error, which tells the cause better."""
_CERTIFICATE_CURES = {
    "mismatch": "set ssl_server_name to a name in it",
    "expired": "renew it",
    "not yet valid": "check the clocks",
}
_SCRIPT_WRAPPER = re.compile(
    r"^ERR Error running script \(call to \w+\): (@user_script: ?\d+: )+-?(?=[A-Z]{2,} )"
)
"""What Redis 6.2 puts before the error of a command in a script. Later servers put nothing."""
_DENIED_IN_SCRIPT = re.compile(
    "ERR (Error running script .*?: )?(ACL failure in script|The user executing the script)"
)
_PASSWORD_CURE = f"give the right one in the URL, in {PASSWORD_VARIABLE} or in a password file"
_SENTINEL_PASSWORD = f"the URL's option sentinel_password or {SENTINEL_PASSWORD_VARIABLE}"
SENTINEL_PASSWORD_CURE = (
    f"set {_SENTINEL_PASSWORD}, and sentinel_username if it has users. "
    "If it is a data server, start the URL with redis:// or rediss://"
)


class Redirect(NodeError):
    """MOVED or ASK. `host` is empty when it is that of the node which answered."""

    slot: int
    host: str
    port: int


class SlowReplyError(TimeoutError):
    """A reply keeps coming, but has used up its time."""


def from_reply(node: str, text: str) -> ServerError:
    """The error for an error reply from the node at address `node`."""
    # Servers echo the arguments of an unknown command, and those may be secrets.
    text = re.split(", with args beginning with| script: (?=on |[0-9a-f]{40})", text)[0]
    text = printable(_SCRIPT_WRAPPER.sub("", text)[:300]).rstrip(". ")
    text = text.removeprefix("EXECABORT Transaction discarded because of: ")
    error = _classify(node, text)
    error.words = text
    error.node = node
    return error


def without_words(reason: NodeError) -> NodeError:
    """A server's reason for hanging up, as a failure of the link and not a command's reply."""
    failure = copy.copy(reason)
    failure.words = ""
    return failure


def is_passing(value: object) -> bool:
    """Whether this is a refusal that tends to go away."""
    if not isinstance(value, NodeError) or isinstance(value, AccessError):
        return False
    return value.code in RETRYABLE


def may_pass(error: ServerError) -> bool:
    """Whether this is such a refusal, or a reply that was lost."""
    return is_passing(error) or (type(error) is NodeError and error.code == LOST)


def never_sent(error: NodeError) -> NodeError:
    """The error for commands that were held back because earlier ones had met `error`."""
    held_back = copy.copy(error)
    held_back.code = UNREACHABLE
    held_back.may_have_run = False
    return held_back


def naming_key(error: AccessError, key: bytes) -> AccessError:
    """Add a command's key to a denial of keys, in which the server may name none."""
    if error.grant != "~" or not key:
        return error
    named = copy.copy(error)
    named.args = (f"{error}, such as {printable(key)}",)
    named.grant = f"~{printable(key)}"
    return named


def unreachable(node: str, problem: str, cure: str = "", *, code: str = UNREACHABLE) -> NodeError:
    """The error for a node that cannot be talked to."""
    return _node_error(NodeError, f"cannot reach {node}: {problem}", cure, code, node)


def client_closed() -> Error:
    """The error for any use of a client after its block."""
    return Error("the client is closed; use it inside its `async with` block")


def scan_closed() -> Error:
    """The error for any use of a scan's pages after its block."""
    return Error("the scan is closed; use its pages inside its `async with` block")


def _node_error(kind: type[E], problem: str, cure: str, code: str, node: str) -> E:
    error = kind(f"{problem}; {cure}" if cure else problem, code=code, node=node)
    error.problem = problem
    return error


def _classify(node: str, text: str) -> ServerError:
    code = text.partition(" ")[0]
    if code == "NOAUTH":
        return AccessError(f"{node} needs a password; {_PASSWORD_CURE}", code=code, node=node)
    if code == "NOPERM" or _DENIED_IN_SCRIPT.match(text):
        grant, advice = _missing_grant(text)
        denial = _node_error(
            AccessError, f"{node} denies this user: {text}", advice, "NOPERM", node
        )
        denial.grant = grant
        return denial
    if code == "DENIED":
        return AccessError(f"{node} is in protected mode; give it a password", code=code, node=node)
    cure = _PASSING.get(code) or _LASTING.get(code)
    if text.startswith("ERR max number of clients"):
        code, cure = UNREACHABLE, "raise maxclients"
    if not cure:
        return ServerError(text, code=code)
    problem = f"{node} answers {text}"
    target = re.fullmatch(r"(?:MOVED|ASK) (\d+) \[?(.*?)\]?:([0-9]{1,5})", text)
    if not target or int(target[1]) >= len(ALL_SLOTS):
        return _node_error(NodeError, problem, cure, code, node)
    redirect = _node_error(Redirect, problem, cure, code, node)
    redirect.slot = int(target[1])
    redirect.host = target[2].strip("?")
    redirect.port = int(target[3])
    return redirect


def _missing_grant(denial: str) -> tuple[str, str]:
    """From the server's words: the ACL rule that is missing, and the advice that goes with it."""
    if command := re.search(r"run the '([^']+)' command", denial):
        rule = f"+{command[1]}"
        if "channel" in denial:
            return rule, f"grant {rule} and that channel"
        return rule, f"grant {rule}"
    if "channel" in denial or "publish" in denial:
        return "&", "grant the channel (&name)"
    if "key" in denial:
        return "~", "grant a key pattern (~pattern) that covers its keys"
    if "database" in denial:
        return "", "grant the database"
    return "", "grant the commands that the script calls"


def from_exception(node: str, error: Exception, endpoint: Endpoint, *, sent: bool) -> Error:
    """The error for an exception while connecting (`sent` is false) or waiting for replies.

    Nothing that the server said during the handshake is quoted: it may echo the password.
    """
    if isinstance(error, Error):
        return error
    while type(error) in _WRAPPERS and isinstance(error.__context__, Exception):
        error = error.__context__
    code = LOST if sent else UNREACHABLE
    if refusal := _refusal(error, endpoint):
        who = f"the sentinel {node}" if endpoint.credentials.are_for_sentinels else node
        return AccessError(f"{who} {refusal}", code=code, node=node)
    problem, cure = _outage(error, endpoint, sent=sent)
    return unreachable(node, problem, cure, code=code)


def _refusal(error: Exception, endpoint: Endpoint) -> str | None:
    """The problem and its cure if waiting cannot help, and otherwise None."""
    text = str(error)
    tls, db = endpoint.tls, endpoint.db
    if isinstance(error, ssl.SSLCertVerificationError):
        cures = (cure for sign, cure in _CERTIFICATE_CURES.items() if sign in error.verify_message)
        cure = next(cures, "set ssl_ca_certs to its CA")
        return f"has a certificate that fails: {error.verify_message.rstrip('.')}; {cure}"
    if tls and "CERTIFICATE_REQUIRED" in text:
        return "wants a client certificate; set ssl_certfile and ssl_keyfile"
    if tls and re.search("UNKNOWN_CA|_CERTIFICATE|CERTIFICATE_", text):
        return "refuses the client certificate; give ssl_certfile a current one from a CA it trusts"
    if "without any password configured" in text or "no password is set" in text:
        if endpoint.credentials.are_for_sentinels:
            return f"has no password; remove {_SENTINEL_PASSWORD}"
        return f"has no password; remove it from the URL and from {PASSWORD_VARIABLE}"
    if isinstance(error, redis.AuthenticationError):
        return _wrong_login(endpoint.credentials)
    if isinstance(error, redis.exceptions.NoPermissionError):
        return f"denies this user database {db}; grant +select and that database"
    if isinstance(error, redis.ResponseError) and not _is_busy(error):
        if "DB index" in text or "SELECT is not allowed" in text:
            return f"has no database {db}; correct the number in the URL"
        return "refuses AUTH or SELECT; check the URL's password and database"
    if isinstance(error, hiredis.ProtocolError):
        if endpoint.has_answered.is_set():
            return "sent a malformed reply (bad RESP); is it Redis or Valkey?"
        return "does not speak the Redis protocol; check the port and the URL's scheme"
    return None


def _is_busy(error: Exception) -> bool:
    """Redis refuses SELECT while a script runs long."""
    return isinstance(error, redis.ResponseError) and str(error).startswith("BUSY ")


def _wrong_login(login: Credentials) -> str:
    if login.are_for_sentinels:
        return f"does not accept the user name or password; {SENTINEL_PASSWORD_CURE}"
    if login.username and not (login.password or login.file or login.provider):
        return (
            "does not accept that user without a password; write a password with a colon "
            "before it, as in redis://:password@host"
        )
    return f"does not accept the user name or password; {_PASSWORD_CURE}"


def _outage(error: Exception, endpoint: Endpoint, *, sent: bool) -> tuple[str, str]:
    """The problem and its cure, for a node that may come back."""
    suffix = "+sentinel" if endpoint.sentinel else ""
    if endpoint.tls:
        other_scheme = f"use redis{suffix}:// if it has no TLS"
    else:
        other_scheme = f"use rediss{suffix}:// if it expects TLS"
    # A wrong scheme shows at the first contact, so it is no cure for a node that has answered.
    if_silent = if_hung_up = "check that it is running"
    if not endpoint.has_answered.is_set():
        if_silent += f", or {other_scheme}"
        if_hung_up += (
            ", or set ssl_certfile if it wants one" if endpoint.tls else f", or {other_scheme}"
        )

    if isinstance(error, socket.gaierror | UnicodeError):
        return "its name does not resolve", "check the host"
    if isinstance(error, ConnectionRefusedError | FileNotFoundError):
        return "nothing listens there", "check the address, and that the server is running"
    if _is_busy(error):
        return "it is busy with a script", _PASSING["BUSY"]
    if isinstance(error, SlowReplyError):
        return "its reply comes too slowly", "check the network, or raise socket_timeout"
    if isinstance(error, TimeoutError):
        return "it does not answer", if_silent
    if isinstance(error, ssl.SSLError) and not sent:
        return f"the TLS handshake failed ({error.reason})", other_scheme
    if isinstance(error, OSError) and not isinstance(error, ConnectionError | ssl.SSLError):
        return str(error.strerror), "check the address and the network"
    return "it closed the connection", if_hung_up
