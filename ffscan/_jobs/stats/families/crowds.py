"""Judging the words that stand in one place of many shapes: which of them vary?

Words that are many and are followed by the same thing make a crowd. A word is judged by its likes,
so one family leaves another's name as it is.
"""

import collections
import os
import re
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ffscan._jobs.stats.families.shapes import (
    ADDRESS,
    CROWD,
    DATE,
    GUESS,
    ID,
    PRONOUNCEABLE,
    WILD,
)

HEAVY = 1_000_000
"""A key of this many bytes is not lost among the names that have no prefix."""
SEPARATORS = r":/|{}#=,;()\[\]\\"
_GLUE = frozenset("-_. +")
"""What joins the words of one name."""
STEP = re.compile(rf"([^-_. +{SEPARATORS}]*)(.?)(.*)")
_DIGITS = re.compile(r"\d+")
_LETTER = re.compile(r"[^\W\d_]")
_CODE = re.compile(r"[a-z]{2}|[A-Z]{1,5}")
_CALENDAR = re.compile(
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    r"|(nov|dec)(ember)?|(mon|fri|sun)(day)?|tue(sday)?|wed(nesday)?|thu(rsday)?|sat(urday)?",
    re.IGNORECASE,
)
_REST_OF_NAME = re.compile(rf"[-_. +][^{SEPARATORS}]*")
_has_mark = re.compile(f"[{WILD}{GUESS}]").search

# How many words make a crowd depends on how much else speaks for it.
_HANDFUL = 3
_FEW = 5
_SEVERAL = 6
_DOZEN = 12
_SCORE = 20
_DOZENS = 30
_MANY = 50
_COUNTLESS = 100


class Leaf(NamedTuple):
    """A shape, with the number and the bytes of its keys."""

    shape: str
    keys: int
    size: int
    width: int
    """The length of its keys, less any numbers between colons, or 0 if that differs."""


Tails = list[tuple[str, Leaf]]
"""Leaves, each with what is left of its shape."""
Step = tuple[str, str]
"""A word and the separator after it, which is empty at the end of a shape."""
Steps = dict[Step, Tails]
Names = dict[str, list[Leaf]]


def _by(steps: Iterable[Step], label: Callable[[Step], object]) -> Iterable[list[Step]]:
    groups = collections.defaultdict[object, list[Step]](list)
    for step in steps:
        groups[label(step)].append(step)
    return groups.values()


def _keys(tails: Tails) -> int:
    return sum([leaf.keys for _, leaf in tails])


def numbered_words(steps: Steps, before: str) -> dict[Step, str]:
    """The words whose digits are an id, as in `user42` but not in `s3` or `v2`."""
    likes = collections.defaultdict[Step, list[Step]](list)
    for step in steps:
        if _DIGITS.search(step[0]):
            likes[_DIGITS.sub(ID, step[0]), step[1]].append(step)
    words = {}
    for (word, separator), group in likes.items():
        tails = [tail for step in group for tail in steps[step]]
        is_prefix = _keys(tails) > 2 * len(group) or all(_has_mark(tail) for tail, _ in tails)
        if word.lower() == "v" + ID:
            varies = len(group) > (_SCORE if is_prefix else _HANDFUL)
        else:
            is_long = any(re.search(r"\d\d$", each) for each, _ in group)
            varies = (
                len(group) >= (_HANDFUL if before or not is_prefix else _HANDFUL + 1)
                or (word, separator) in steps
                or (is_long and not is_prefix and separator not in _GLUE)
            )
        if varies:
            words.update(dict.fromkeys(group, word))
    return words


def stems_of(crowd: list[Step], mark: str, *, anywhere: bool) -> dict[Step, str]:
    """Each word as `mark`, after the letters that it shares with a good part of the others.

    With `anywhere`, a dozen words that begin alike are enough, however large the crowd.
    """
    groups = collections.defaultdict[str, list[Step]](list)
    for step in crowd:
        groups[step[0][:3]].append(step)
    stems = {}
    for start, group in groups.items():
        is_known = any(word.endswith(CROWD) for word, _ in group)
        if len(start) == 3 and start.isalpha() and (len(group) >= _HANDFUL or is_known):
            stem = os.path.commonprefix([word for word, _ in group])  # noqa: RUF071 (by letter)
            stem = re.split(r"[\W\d]", stem)[0]
            is_clear = anywhere and len(stem) > 3 and len(group) >= _DOZEN
            if is_known or is_clear or len(group) * 3 >= len(crowd):
                stems[start] = stem + CROWD
    if len(stems) > _SEVERAL:  # Such as first names, each before many surnames.
        stems.clear()
    return {step: stems.get(step[0][:3], CROWD if step[0] == CROWD else mark) for step in crowd}


def free_text(steps: Steps, before: str) -> list[Step]:
    """The words of slugs, phrases and paths, which turn up in the next place as well."""
    words = {word for word, _ in steps if word.isalpha()}
    if not before or len(words) < _SEVERAL:
        return []
    following = {
        STEP.findall(tail)[0][0] for tails in steps.values() for tail, _ in tails[:_COUNTLESS]
    }
    recurring = words & following
    if len(recurring) < max(_SEVERAL, len(words) * 0.6):
        return []
    separators = {separator for word, separator in steps if word in recurring}
    return [
        (word, separator)
        for word, separator in steps
        if word in recurring or (word.isalpha() and separator in separators & _GLUE)
    ]


def crowd_among(steps: Steps, sequels: dict[Step, Names], before: str) -> list[Step]:
    """The steps whose words vary. `sequels` has the families that follow each step."""
    keys = {step: _keys(tails) for step, tails in steps.items()}
    words = [step for step in steps if step[0].strip(WILD)]
    marks = [step for step in steps if step[0] and not step[0].strip(WILD)]
    if not words:
        return marks if len({word for word, _ in marks}) > 1 else []
    # A thin word has about a key for each thing that follows it, so nothing else tells keys apart.
    thin = {step for step in words if keys[step] <= 2 * len(sequels[step])}
    sharers = collections.defaultdict[str, list[Step]](list)
    for step in words:
        for sequel in sequels[step]:
            sharers[sequel].append(step)
    known = {sequel for step in marks if step[0] == CROWD for sequel in sequels[step]}
    is_alone = len(thin) == len(steps)
    crowd: set[Step] = set()
    for sequel, group in sharers.items():
        if sequel in known or len(group) >= _HANDFUL:
            crowd.update(_varying(group, sequel, before, thin, sequel in known, is_alone))
        opens_address = before and sequel[:1] in _GLUE and sequel[1:2] == ADDRESS
        if opens_address and (len(group) >= _HANDFUL or any(word == ADDRESS for word, _ in marks)):
            crowd.update(group)
    # A slug or a path that has begun to vary goes on varying.
    if before[-2:-1] == CROWD and before[-1] in _GLUE | {"/"}:
        crowd.update(words if len(words) >= _SEVERAL and before[-1] in _GLUE else thin)
    crowd.update(_long_names(steps, sequels, keys, before))
    if before:
        crowd.update(_short_ids(steps, thin))
    # Thin words make a crowd whatever follows them, if they are many or begin alike.
    for group in _by(thin, lambda step: step[1]):
        if len(group) >= ((_DOZEN if is_alone else _MANY) if before else 5 * _COUNTLESS):
            crowd.update(group)
    for group in _by(thin, lambda step: (step[0][:5], step[1])):
        if len(group) >= _DOZEN:
            crowd.update(group)
    if not crowd:
        return []
    if before:  # Rare names beside a crowd join it, unless they are single plain words.
        ends = {separator for _, separator in crowd}
        crowd.update(step for step in thin if step[1] in _GLUE and keys[step] <= 2)
        crowd.update(step for step in thin if step[1] in ends and not step[0].isalpha())
    crowd -= _outsiders(crowd, steps, keys, before)
    return [*crowd.union(marks)] if crowd else []


def _short_ids(steps: Steps, thin: set[Step]) -> list[Step]:
    """Ids too short to tell by their look: rare, all of one width, and mostly no words."""
    likes = collections.defaultdict[tuple[str, str, int], list[Step]](list)
    for step, tails in steps.items():
        if step in thin or step[0] == ID:
            for tail, leaf in tails:
                likes[step[1], tail, leaf.width].append(step)
    crowd = []
    for (*_, width), group in likes.items():
        if width and len(set(group)) >= _FEW:
            unsayable = [word for word, _ in group if not _is_word(word)]
            if len(unsayable) * 2 > len(group):
                crowd += group
    return crowd


def _is_word(text: str) -> bool:
    """Whether the text could be a word or an abbreviation."""
    return text.isalpha() and (len(text) < 5 or bool(PRONOUNCEABLE.fullmatch(text.lower())))


def _long_names(
    steps: Steps, sequels: dict[Step, Names], keys: dict[Step, int], before: str
) -> list[Step]:
    """The first words of names such as `ann_lee` and `bob.smith`, which vary as a whole."""
    sharers = collections.defaultdict[str, set[Step]](set)
    sparse = {step for step, tails in steps.items() if keys[step] <= _HANDFUL * len(tails)}
    for step, names in sequels.items():
        for sequel in names if step[0].strip(WILD) else ():
            found = _REST_OF_NAME.match(sequel)
            rest = sequel[found.end() :] if found else sequel
            if step in sparse or (_LETTER.search(rest) and not (found and ID in found[0])):
                sharers[rest].add(step)
    crowd: list[Step] = []
    for rest, group in sharers.items():
        if _LETTER.search(rest):
            enough = _DOZEN if before else _MANY
        else:
            enough = _DOZEN if len(sparse) == len(steps) else _DOZENS
        if len(group) >= enough and (before or _LETTER.search(rest)):
            crowd += group
    return crowd


def _varying(
    group: list[Step], sequel: str, before: str, thin: set[Step], is_known: bool, is_alone: bool
) -> list[Step]:
    """Of the words that `sequel` follows, those that make a crowd.

    With `is_known` a crowd is there already, and with `is_alone` no larger family is beside them.
    """
    has_words = bool(_LETTER.search(sequel))
    is_bare_id = not has_words and bool(_has_mark(sequel))
    # A first word is most often a prefix, and `word:<id>` is how unrelated families look too.
    # So those take the most words to make a crowd, and a sequel such as `:cart` takes the fewest.
    if not before:
        enough = _MANY if has_words else 2 * _COUNTLESS
        enough_thin = enough if is_bare_id else _SCORE if has_words else _MANY
    else:
        follows_id = before[-2:-1] in set(WILD)
        is_telling = has_words or DATE in sequel or (sequel[:1] in _GLUE and CROWD in sequel)
        enough = _DOZENS if follows_id else _DOZEN if is_telling else _COUNTLESS
        enough_thin = _SEVERAL if is_alone and not follows_id else _SCORE
    if len(group) >= enough or (is_known and before and not is_bare_id):
        return group
    few = [step for step in group if step in thin]
    if len(few) >= enough_thin or is_known:
        return group if before and len(few) * 2 >= len(group) and len(few) >= _SEVERAL else few
    # Fewer are enough if they are of one kind, such as months or country codes.
    dates = [step for step in group if _CALENDAR.fullmatch(step[0])]
    codes = [step for step in group if before and _CODE.fullmatch(step[0])]
    numbered = [step for step in group if before and ID in step[0]]
    kinds = (dates, _HANDFUL), (codes, _SEVERAL), (numbered, _DOZEN)
    return [step for kind, least in kinds if len(kind) >= least for step in kind]


def _outsiders(crowd: set[Step], steps: Steps, keys: dict[Step, int], before: str) -> set[Step]:
    """The words that only stand where a crowd does, and name something of their own."""
    usual = statistics.median(keys[step] for step in crowd)
    large = {step for step in crowd if keys[step] > _SCORE * usual}
    # Where a few names are merely far more common than the rest, more lie in between.
    between = sum(keys[step] > _HANDFUL * usual for step in crowd) - len(large)
    if between > len(large) or len(large) >= _DOZEN:
        large.clear()
    heavy = {
        step for step in crowd if not before and sum(leaf.size for _, leaf in steps[step]) >= HEAVY
    }
    widths = {step: steps[step][0][1].width for step in crowd if keys[step] <= 2}
    odd = set()
    for width, count in collections.Counter(widths.values()).most_common(1):
        if width and count >= max(_DOZEN, len(crowd) * 0.9):
            odd = {step for step in widths if widths[step] != width}
            odd = {step for step in odd if PRONOUNCEABLE.fullmatch(step[0])}
    return large.union(*[each for each in (heavy, odd) if len(each) < _SCORE])
