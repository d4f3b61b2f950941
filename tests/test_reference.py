"""The manual lists every public name, command, key and metric, as the code has them."""

import inspect
import re
from pathlib import Path

import click
import prometheus_client
import pytest

import ffscan
import ffscan.aio
import ffscan.deadlines
import ffscan.testing
from ffscan._cli.main import ffscan as group
from ffscan._cli.status import Status
from ffscan._service import config_file
from ffscan._service.metrics import Metrics
from ffscan.testing import strategies
from tests.support.signatures import parameters, signature_text, wrapped

DOCS = Path(__file__).parent.parent / "docs"
PAGE = (DOCS / "reference.md").read_text()
PROSE = re.sub(r"```.*?```", "", PAGE, flags=re.DOTALL)
PUBLIC = {
    name: getattr(module, name)
    for module in (ffscan, ffscan.deadlines, ffscan.testing, strategies)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
CLASSES = [each for each in PUBLIC.values() if inspect.isclass(each)]


def commands(parent=group, path="ffscan"):
    """Each command that is no group, under the words that call it."""
    context, found = click.Context(parent), {}
    for name in parent.list_commands(context):
        command, words = parent.resolve_command(context, [name])[1], f"{path} {name}"
        found |= commands(command, words) if isinstance(command, click.Group) else {words: command}
    return found


def options(command):
    return [each for each in command.params if isinstance(each, click.Option)]


def usage_text(path, command):
    context = click.Context(command)
    words = [
        each.make_metavar(context) for each in command.params if isinstance(each, click.Argument)
    ]
    for option in options(command):
        value = option.make_metavar(context).strip("[]")
        word = option.opts[0] if option.is_flag else f"{option.opts[0]} {value}"
        words.append(word if option.required else f"[{word}]")
    return wrapped([*path.split()[1:], *words], "ffscan ")


def shown(language):
    """The entries of the page's code blocks. Each begins with a line that is not indented."""
    blocks = re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return [entry for block in blocks for entry in re.findall(r"^\S.*(?:\n .*)*", block, re.M)]


def require_same(actual, expected):
    stale = [f"Take this out:\n{each}" for each in actual if each not in expected]
    missing = [f"Paste this in:\n{each}" for each in expected if each not in actual]
    if stale or missing:
        pytest.fail("\n\n".join(["docs/reference.md is out of date.", *stale, *missing]), False)


def table(heading, page=PAGE):
    """Each name in the first column of the table with this heading, and the rest of its row."""
    rows = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", page, re.M)[1]
    cells = [row.split("|", 2)[1:] for row in rows.splitlines()]
    return {name: rest for first, rest in cells for name in re.findall(r"`([-\w]+)", first)}


def test_every_public_name_has_its_real_signature():
    require_same(shown("py"), [signature_text(*each, CLASSES) for each in PUBLIC.items()])


def test_every_name_option_and_member_is_explained():
    names = set(PUBLIC)
    for entry in shown("py"):
        names.update(re.findall(r"^    (?:async )?(?:def )?(\w+)", entry, re.M))
        names.update(re.findall(r"(\w+): [^:]*? = ", entry))
    for kind in CLASSES:
        if inspect.isfunction(vars(kind).get("__init__")):
            names.update(re.findall(r"self\.([a-z]\w*)\b.* = ", inspect.getsource(kind.__init__)))
    quoted = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", PROSE))))
    assert sorted(names - quoted) == []


def test_the_asyncio_names_are_listed_and_take_the_same_arguments():
    assert set(table("In `ffscan.aio`")) == set(ffscan.aio.__all__)
    for name in ffscan.aio.__all__:
        ours, theirs = getattr(ffscan.aio, name), getattr(ffscan, name)
        if inspect.isclass(ours):
            assert {each for each in dir(ours) if each[0] != "_"} <= set(dir(theirs))
        else:
            assert list(parameters(ours)) == list(parameters(theirs))


def test_every_command_has_its_real_flags():
    require_same(shown("text"), [usage_text(*each) for each in commands().items()])


def test_every_flag_is_explained_with_its_default():
    rows = table("Flag")
    flags = [option for command in commands().values() for option in options(command)]
    assert set(rows) == {option.opts[0] for option in flags}
    for option in flags:
        if option.show_default is True:
            assert f"default is {option.default:,g}" in rows[option.opts[0]]


def test_every_config_key_is_listed():
    assert set(table("Key")) == {*config_file._TOP_KEYS, "scanners"}
    listed = {kind: set(re.findall(r"`(\w+)`", row)) for kind, row in table("`kind`").items()}
    assert listed == {
        kind: set(inspect.signature(make).parameters)
        for kind, make in config_file._BUILT_IN_KINDS.items()
    }


def test_every_metric_is_listed_with_its_type():
    registry = prometheus_client.CollectorRegistry()
    Metrics(registry)
    rows = table("Metric", (DOCS / "operating.md").read_text())
    listed = {name: row.split("|")[0].strip() for name, row in rows.items()}
    assert listed == {
        each.name + ("_total" if each.type == "counter" else ""): each.type
        for each in registry.collect()
    }


def test_every_exit_status_is_listed():
    assert set(table("Exit status")) == {str(each.value) for each in Status}
