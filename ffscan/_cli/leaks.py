"""`ffscan prune` without a target: look for the indexes that leak."""

import click
import trio
from click.core import ParameterSource

from ffscan._cli.logs import say
from ffscan._cli.progress import ProgressBar
from ffscan._cli.signals import run_until_signal
from ffscan._cli.status import Status
from ffscan._cli.stdout import Stdout
from ffscan._errors import Error, describe
from ffscan._io.client import open_client
from ffscan._io.credentials import PASSWORD_VARIABLE
from ffscan._io.endpoint import Endpoint
from ffscan._io.url import Url, split_url
from ffscan._jobs.prune.leaks.result import Leak
from ffscan._jobs.prune.leaks.search import LeakSearch
from ffscan._keyspace.selection import Selection
from ffscan._reports import leaks as report
from ffscan._scan.options import Options
from ffscan.state._model import UNSHARDED


def find(endpoint: Endpoint, selection: Selection, options: Options, style: str) -> Status:
    """Print each leak, in the style `table` or `jsonl`."""
    search = LeakSearch(selection, options)
    out = Stdout()

    async def look() -> Status:
        async with open_client(endpoint, options.patience) as client:
            with ProgressBar() as bar:
                search.on_progress = bar.show
                await search.run(client, every_db=not endpoint.names_db)
        return Status.CLEAN

    try:
        status = run_until_signal(look)
    except Error as error:
        if not search.result().leaks:
            raise
        say(f"error: {describe(error)}")
        status = Status.FAILED
    found = search.result()
    rows = [(each, _command(each, endpoint, selection)) for each in found.leaks]
    if style == "jsonl":
        text = "".join(report.as_json(*row) for row in rows)
    else:
        text = report.as_table(rows)
    trio.run(out.write, text.encode())
    for line in report.closing_lines(found):
        say(line)
    if any(map(_loses_password, {each.db == endpoint.db for each in found.leaks})):
        say(f"the commands leave out the URL's password; put it back, or set {PASSWORD_VARIABLE}")
    if status is not Status.CLEAN:
        say("stopped before the search had ended, so there may be other leaks")
        return status
    return Status.CLEAN if found.complete and not found.leaks else Status.UNCLEAN


def _command(leak: Leak, endpoint: Endpoint, selection: Selection) -> str:
    """It reaches the server as this command has, and stays within this command's selection."""
    given = click.get_current_context().params
    words = ["ffscan", "prune"]
    if not _can_leave_url_out(is_same_db=leak.db == endpoint.db):
        words.append(_public_url(split_url(given["url"]), leak.db))
    words += report.mending_flags(leak)
    for pair in (given["address_map"] or {}).items():
        words += "--map", "=".join(pair)
    where, shard = selection.where, selection.start.shard
    flags = {
        "--password-file": given["password_file"],
        "--keys-from": given["keys_from"],
        "--no-ttl": where.no_ttl,
        "--idle-for": where.idle_for and f"{where.idle_for:f}".rstrip("0").rstrip(".") + "s",
        "--trust-idle-times": where.trust_idle_times,
        "--larger-than": where.larger_than and f"{where.larger_than}B",
        "--shard": shard != UNSHARDED and f"{shard[0]}/{shard[1]}",
    }
    for flag, value in flags.items():
        if value:
            words += [flag] if value is True else [flag, str(value)]
    return report.for_a_shell(words)


def _can_leave_url_out(*, is_same_db: bool) -> bool:
    source = click.get_current_context().get_parameter_source("url")
    return is_same_db and source is ParameterSource.ENVIRONMENT


def _loses_password(is_same_db: bool) -> bool:
    url = split_url(click.get_current_context().params["url"])
    has_password = url.userinfo.partition(":")[2] or "password=" in url.query
    return bool(has_password) and not _can_leave_url_out(is_same_db=is_same_db)


def _public_url(url: Url, db: int) -> str:
    """The URL of one database, without any password."""
    user = url.userinfo.partition(":")[0]
    dropped = "password", "sentinel_password", "db", "virtual_host"
    query = [each for each in url.query.split("&") if each.partition("=")[0] not in ("", *dropped)]
    if url.is_unix:
        path, query = url.path, [*query, f"db={db}"]
    else:
        path = f"{url.path.partition('/')[0]}/{db}" if url.is_sentinel else str(db)
    address = f"{url.scheme}://{user}{'@' * bool(user)}{url.hosts}/{path}"
    return f"{address}?{'&'.join(query)}" if query else address
