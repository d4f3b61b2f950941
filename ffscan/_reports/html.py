"""The report as one web page that needs no network. The template escapes all that it is given."""

import base64
import hashlib
import importlib.resources

import attrs
import jinja2
import squarify

from ffscan._jobs.stats.result import Family, KeyStats
from ffscan._reports import figures
from ffscan._reports import report as words
from ffscan._reports.names import shown
from ffscan._reports.report import StatsReport
from ffscan._text import printable
from ffscan._units import format_size

_TILES = 40
_WIDE, _TALL = 2.6, 0.8
"""The treemap's width over its height, on a desk and on a phone."""


@attrs.frozen
class _Tile:
    name: str
    family: Family
    lasting: float
    """The share of it that never expires."""
    places: tuple[dict[str, float], dict[str, float]]
    """Its `x`, `y`, `dx` and `dy` in the wide map and in the tall one, in percent."""


def render_html(report: StatsReport) -> str:
    files = importlib.resources.files(__package__) / "page"
    template, style, script = (
        (files / name).read_text(encoding="utf-8") for name in ("page.html", "page.css", "sort.js")
    )
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        number=lambda value: "" if value is None else f"{value:,}",
        size=lambda value: "" if value is None else format_size(value),
        printable=printable,
        shown=shown,
    )
    return environment.from_string(template).render(
        report=report,
        stats=report.stats,
        words=words,
        figures=figures,
        tiles=_tiles(words.shortened(report.whole, _TILES)),
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _tiles(stats: KeyStats) -> list[_Tile]:
    """Areas stand for bytes, or else for keys."""
    named = [(printable(each.pattern) or '""', each) for each in stats.families]
    if stats.others:
        named.append((f"({stats.other_families:,} more)", stats.others))
    named.sort(key=lambda pair: -_weight(pair[1]))
    weights = [_weight(family) for _, family in named]
    places = zip(_layout(weights, _WIDE), _layout(weights, _TALL), strict=True)
    return [
        _Tile(name, family, _lasting(family) / _weight(family), place)
        for (name, family), place in zip(named, places, strict=True)
    ]


def _weight(family: Family) -> int:
    return family.bytes or family.keys or 1


def _lasting(family: Family) -> int:
    return (family.without_ttl_bytes if family.bytes else family.without_ttl) or 0


def _layout(weights: list[int], ratio: float) -> list[dict[str, float]]:
    if not weights:
        return []
    width = 100 * ratio
    boxes = squarify.squarify(squarify.normalize_sizes(weights, width, 100), 0, 0, width, 100)
    return [box | {"x": box["x"] / ratio, "dx": box["dx"] / ratio} for box in boxes]
