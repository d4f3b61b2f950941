"""Taking a URL apart, as people paste it.

No part of a password may be taken for a host or reach a message. So text that can be read in two
ways is refused, and an error quotes nothing from the URL but the name of an unknown option.
"""

import re
from urllib.parse import unquote

import attrs

from ffscan._errors import ConfigError
from ffscan._io.credentials import PASSWORD_VARIABLE
from ffscan._io.passwords import PASSWORD_KEY
from ffscan._text import suggest

SENTINEL_FORM = "redis+sentinel://[user:password@]host1:26379,host2:26379/service[/db]"
SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_server_name",
    "ssl_cert_reqs",
    "ssl_check_hostname",
)
_OPTIONS = ("db", "username", "password", "socket_timeout", "ssl", *TLS_OPTIONS, *SENTINEL_OPTIONS)
# These tune redis-py's own client. They say nothing of where to connect, how safely, or as whom.
_IGNORED_OPTIONS = (
    "client_name",
    "decode_responses",
    "encoding",
    "encoding_errors",
    "health_check_interval",
    "legacy_responses",
    "lib_name",
    "lib_version",
    "max_connections",
    "protocol",
    "retry_on_error",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_keepalive_options",
    "socket_read_size",
    "timeout",
)

_UNIX_SCHEMES = ("unix", "redis+unix", "valkey+unix", "redis+socket", "socket")
_SCHEME = r"(?:redis|valkey)s?(?:\+sentinel)?|" + "|".join(map(re.escape, _UNIX_SCHEMES))
_BETWEEN_URLS = re.compile(rf"[,;]\s*(?=(?:{_SCHEME})://)", re.I)
_QUOTES = ('""', "''", "``", "\u201c\u201d", "\u2018\u2019")
_ASSIGNMENT = re.compile(r"^(?:export\s+)?\w+\s*=\s*(?=\W?[\w+]+://)")
_PLACEHOLDER = re.compile(r"^\$|^%\w+%$|^\{\{|(?<=[:/@=,])\$\{[A-Za-z_]\w*(:?-[^}]*)?\}")


@attrs.frozen(kw_only=True, repr=False)
class Url:
    """The parts of a Redis URL, still percent-encoded. Two are equal if only the hosts differ."""

    scheme: str
    userinfo: str
    hosts: str = attrs.field(eq=False)
    path: str
    query: str

    @property
    def is_unix(self) -> bool:
        return self.scheme in _UNIX_SCHEMES

    @property
    def is_sentinel(self) -> bool:
        return self.scheme.endswith("+sentinel")

    @property
    def is_tls(self) -> bool:
        return self.scheme.startswith(("rediss", "valkeys"))


def split_url(text: object) -> Url:
    """The parts of a URL, or of a list of URLs that differ in their hosts alone."""
    if is_postgres(text):
        raise ConfigError(
            "PostgreSQL has no keys or Redis indexes to scan, and only the suspension timeout "
            "scanner runs on it; give a redis:// or valkey:// URL"
        )
    if _PLACEHOLDER.search(unwrap(text)):
        raise ConfigError(
            "the URL names a variable, and ffscan expands none; leave the URL out and set "
            f"FFSCAN_URL, or pass just the password in {PASSWORD_VARIABLE}"
        )
    urls = [_split_one(each.strip()) for each in _BETWEEN_URLS.split(unwrap(text))]
    if any(each != urls[0] for each in urls):
        raise ConfigError(
            "the URLs in the list differ in more than their hosts; "
            "write one URL, as in redis://user:password@host1:6379,host2:6379/0"
        )
    if urls[0].is_unix:
        return urls[0]
    return attrs.evolve(urls[0], hosts=",".join(each.hosts for each in urls))


def unwrap(text: object) -> str:
    """A URL without the spaces, the quotes and the `REDIS_URL=` that were pasted with it."""
    if not isinstance(text, str):
        return ""
    line = _unquoted(text.removeprefix("\ufeff"))
    return _unquoted(_ASSIGNMENT.sub("", line))


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if text[:1] + text[-1:] in _QUOTES else text


def is_postgres(text: object) -> bool:
    """SQLAlchemy's `postgresql+driver://` counts too."""
    return bool(re.match(r"postgres(ql)?(\+\w+)?://", unwrap(text), re.I))


def split_userinfo(rest: str, form: str) -> tuple[str, str]:
    """Split what follows the scheme, unless part of a password could be taken for something else.

    `form` is the kind of URL to recommend.
    """
    _refuse_misplaced_password(rest, form)
    userinfo, _, rest = rest.rpartition("@")
    if re.search("[/?#]", userinfo) or "#" in rest:
        raise ConfigError(
            "the URL has a stray /, ?, # or @; in a password or path, write them as "
            f"%2F, %3F, %23 and %40, or pass the password in {PASSWORD_VARIABLE}"
        )
    return userinfo, rest


def parse_options(query: str) -> dict[str, str]:
    """The options that have an effect, decoded."""
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name == "virtual_host":  # Celery's name for it
            name = "db"
        if name in _OPTIONS:
            options[name] = decode(value)
        elif name not in _IGNORED_OPTIONS:
            # After a password, what looks like an option may be the rest of that password.
            after_password = any("password" in each for each in options)
            safe_to_show = not after_password and re.fullmatch("[a-z_]+=.*", pair)
            shown = f" {name!r}" if safe_to_show else ""
            raise ConfigError(f"the URL has an unknown option{shown}; {suggest(name, _OPTIONS)}")
    return options


def flag(options: dict[str, str], name: str, *, default: bool) -> bool:
    """The value of an option that is true or false."""
    word = options.get(name, str(default)).lower()
    if word in ("true", "yes", "1"):
        return True
    if word in ("false", "no", "0"):
        return False
    raise ConfigError(f"the URL's {name} must be true or false")


def decode(part: str) -> str:
    """Undo the percent-encoding. Bytes that are not UTF-8 are kept, for `credentials.encode`."""
    return unquote(part, errors="surrogateescape")


def _split_one(text: str) -> Url:
    scheme, found, rest = text.partition("://")
    if not found or not re.fullmatch(_SCHEME, scheme.lower()):
        raise _not_a_url(text)
    userinfo, rest = split_userinfo(rest, _form_for(text))
    location, _, query = rest.partition("?")
    hosts, slash, path = location.partition("/")
    url = Url(scheme=scheme.lower(), userinfo=userinfo, hosts=hosts, path=path, query=query)
    if url.is_unix and (hosts or not slash):
        raise ConfigError("a unix URL needs an absolute path, as in unix:///run/valkey.sock")
    return url


def _not_a_url(text: str) -> ConfigError:
    """The error for text without a known scheme. It is often another client's way to say it."""
    if re.match("sentinel://", text, re.I) or re.search(r",\s*serviceName=", text, re.I):
        return ConfigError(
            f"that is another client's form for Sentinel; write it as {SENTINEL_FORM}, "
            "where the service is the master's name"
        )
    if re.match(r"(redis|valkey)-cli\s", text):
        return ConfigError(f"that is a command; give a URL alone, as in {_form_for(text)}")
    if re.search(r",\s*\w+\s*=", text):
        return ConfigError(
            f"that is a connection string and not a URL; write it as {_form_for(text)}, "
            f"or leave the password out and pass it in {PASSWORD_VARIABLE}"
        )
    return ConfigError(
        "the URL's scheme is missing or unknown; write it as redis://host:6379, or start it with "
        "rediss:// for TLS, valkey://, valkeys://, unix://, redis+sentinel:// or postgresql://"
    )


def _form_for(text: str) -> str:
    """The form to recommend in place of `text`. It never drops TLS that `text` asks for."""
    if re.search(r"^(rediss|valkeys)|ssl\s*=\s*true|\s--tls", text, re.I):
        return "rediss://:password@host:port"
    return "redis://:password@host:port"


def _refuse_misplaced_password(rest: str, form: str) -> None:
    """In `host:6379,password=Top@Secret`, the host would be `Secret`."""
    before_options = rest.partition("?")[0]
    is_appended = re.search(rf"[,;\s]{PASSWORD_KEY}|\s(-a|--pass)\s", rest, re.I)
    if is_appended or re.search(f"&{PASSWORD_KEY}", before_options, re.I):
        raise ConfigError(
            f"the URL seems to have a password after its address; write it as {form} with the "
            f"password percent-encoded, or pass the password in {PASSWORD_VARIABLE}"
        )
