"""Whether to believe that some indexes exist to list the keys of a template.

That members resolve proves little. Small numbers resolve against any family with numeric ids, and
a list of users resolves against their carts, though a user without a cart is not dead. So:

- No other template may find keys for the members that this one calls dead.
- A member that spells out a whole key, such as `page:7`, needs nothing more.
- Random ids need two of these signs: the names are related; the indexes look like indexes, by
  their name or their number; they list most keys of the template. Without related names, those
  keys must expire too.
- Any other ids need related names, and indexes that list most of a family of expiring keys.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterable
from typing import Literal

from ffscan._jobs.prune.leaks.sampling import SampledFamily
from ffscan._jobs.prune.leaks.templates import WHOLE_KEY, Template

Belief = Literal["yes", "no", "if they list most keys"]

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_RANDOM = re.compile(
    rb"[0-9A-Za-z]{16} | [\x00-\x08\x0e-\x1f] | [0-9a-f]{8}-[0-9a-f]{4}-"
    rb"| (?=[0-9A-Za-z]{8}) (?: [0-9]++[A-Za-z]++[0-9]++[A-Za-z] | [A-Za-z]++[0-9]++[A-Za-z]++[0-9]"
    rb"| (?:[a-z]{1,2}+[A-Z]++){2} )",
    re.VERBOSE,
)
_SPELT_OUT = re.compile(rb"[A-Za-z].*[:/|._#-].|[:/|].*[A-Za-z]", re.DOTALL)
_OF_INDEXES = {"id", "idx", "index", "indexe", "tag", "key", "entry", "ref", "dep", "registry"}
_OF_ANY_KEY = {"data", "entry", "key", "id", "val", "value", "obj", "object", "meta", "cache"}
_MANY_INDEXES = 10
_BY_CHANCE = 0.75
"""An unrelated family with keys for more of the dead members than this may be the real one."""


def is_random(member: bytes) -> bool:
    """Whether no other family would have this id by chance."""
    return bool(_RANDOM.search(member))


def look_of(member: bytes) -> tuple[bool, ...]:
    """What the members of one kind of index tend to share."""
    return member.isdigit(), b":" in member, is_random(member)


def mostly(test: Callable[[bytes], object], members: Iterable[bytes]) -> bool:
    some = list(itertools.islice(members, 200))
    return 2 * sum(1 for each in some if test(each)) > len(some)


def are_related(pattern: str, template: Template) -> bool:
    """Whether the indexes' name has the words that say what the template's keys are."""
    ours = _stems(pattern)
    before, after = (_stems(each.decode("latin-1")) for each in template)
    if "cache" in before + after and "cache" not in ours:
        return False  # What has dropped out of a cache still exists.
    before, after = (
        [word for word in side if len(word) > 1 and word not in _OF_ANY_KEY]
        for side in (before, after)
    )
    telling = before[-1:] + after or (["cache"] if "cache" in _stems(template.text) else [])
    return bool(telling) and all(_is_among(word, ours) for word in telling)


def best_template(
    family: SampledFamily, owned: Collection[Template], is_index: Callable[[bytes], object]
) -> Template | None:
    """The one template that accounts for the family's live members, if there is one.

    `owned` has the templates whose prefix is the very name of an index of theirs.
    """
    members, ttls = family.members, family.ttls
    are_random = mostly(is_random, members)

    def is_likely(template: Template) -> bool:
        if are_random or _speaks_for_itself(template, ttls[template]):
            return True
        # `people:age:*` holds the id 30, and `people:age:30` exists, by chance.
        names_indexes = mostly(is_index, map(template.key, ttls[template]))
        return are_related(family.pattern, template) and not names_indexes

    likely = [template for template, live in ttls.items() if live and is_likely(template)]
    for template in sorted(likely, key=lambda each: len(each.text)):
        live = ttls[template].keys()
        dead = len(members) - len(live)
        for rival, found in ttls.items():
            saved = found.keys() - live
            if rival.prefix == template.prefix and rival.suffix.startswith(template.suffix):
                # A companion of a key, such as a copy, may outlive it for a while.
                allowed = 0.25 * dead if all(found[each] >= 0 for each in saved) else 0
            elif rival in likely:
                allowed = 0
            else:  # An index that bears the very name of its keys leaves no such doubt.
                allowed = dead if template in owned else _BY_CHANCE * dead
            if len(saved) > allowed + len(live) / 1000:  # Keys come and go between two lookups.
                break
        else:
            return template
    return None


def belief(pattern: str, indexes: int, template: Template, live: dict[bytes, int]) -> Belief:
    """Judge the rule for the indexes of `pattern`, given the PTTLs of their live members' keys."""
    if _speaks_for_itself(template, live):
        return "yes"
    are_random = mostly(is_random, live)
    keys_expire = mostly(lambda member: live[member] >= 0, live)
    look_like_indexes = indexes >= _MANY_INDEXES or _OF_INDEXES.intersection(_stems(pattern))
    if are_related(pattern, template):
        if are_random and (look_like_indexes or pattern.count(":") > 1):
            return "yes"
        return "if they list most keys" if are_random or keys_expire else "no"
    if are_random and keys_expire and look_like_indexes and not _plural_in(pattern):
        return "if they list most keys"
    return "no"


def lists_something_else(pattern: str, template: Template) -> bool:
    """As `user:*:following` and `shop:ratings` do, though their names are related to the keys'."""
    last, theirs = pattern.rpartition(":")[2], _stems(template.text)
    if "*" in last or not are_related(pattern, template):
        return False
    if "*" not in pattern and pattern.count(":") > 1:
        return False  # Its last part is a value, as in `people:city:athens`.
    words = _stems(last)
    if _OF_INDEXES.intersection(words) or (words and _is_among(words[-1], theirs)):
        return False
    is_of_one_key = pattern.encode().startswith(template.prefix + b"*")
    return is_of_one_key or bool(_plural_in(pattern))


def _speaks_for_itself(template: Template, live: Collection[bytes]) -> bool:
    return template == WHOLE_KEY and mostly(lambda m: _SPELT_OUT.search(m) or is_random(m), live)


def _plural_in(pattern: str) -> str:
    """What the indexes' last word says that they list, or nothing."""
    last = "".join(_WORDS.findall(pattern)[-1:]).lower()
    is_plural = len(last) > 3 and last.endswith("s") and not last.endswith(("ss", "us", "is"))
    return _stem(last) if is_plural and _stem(last) not in _OF_INDEXES else ""


def _is_among(word: str, others: list[str]) -> bool:
    """`sess` counts as `session`."""
    return any(
        word == other
        or (min(len(word), len(other)) > 3 and (word.startswith(other) or other.startswith(word)))
        for other in others
    )


def _stems(text: str) -> list[str]:
    return [_stem(word.lower()) for word in _WORDS.findall(text.replace("{member}", " "))]


def _stem(word: str) -> str:
    return re.sub("(?<=..)(?<!s)s$", "", re.sub("ies$", "y", word))
