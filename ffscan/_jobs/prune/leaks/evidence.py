"""Whether to believe that some indexes exist to list the keys of a template.

That members resolve proves little. Small numbers resolve against any family with numeric ids, and
a list of users resolves against their carts, though a user without a cart is not dead. So:

- No other template may find keys for the members that this one calls dead.
- The keys must not be lists or sets without a TTL. Those vanish whenever they are empty.
- A member that spells out a whole key with its namespace, such as `page:7`, needs nothing more.
- Any other needs related names: the indexes' name has each word that says what the keys are.
- Random ids also need indexes that look like indexes, or that list most keys of the template.
- Numbers, dates and words also need indexes that list most of a family of expiring keys.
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
    rb"""
    [0-9A-Za-z]{16}                 # a long token
    | [\x00-\x08\x0e-\x1f]          # a binary id
    | [0-9a-f]{8}-[0-9a-f]{4}-      # a UUID
    | (?=[0-9A-Za-z]{8})            # a short token, if it keeps changing
      (?: [0-9]++[A-Za-z]++[0-9]++[A-Za-z] | [A-Za-z]++[0-9]++[A-Za-z]++[0-9]  # digits and letters
      | (?:[a-z]{1,2}+[A-Z]++){2} )                                            # or its case
    """,
    re.VERBOSE,
)
_HAS_NAMESPACE = re.compile(
    rb"""
    (?! [a-z]+:// )                                     # A URL has none,
    (?! [0-9A-Fa-f]{0,4} (?: :[0-9A-Fa-f]{0,4} ){3,}$ ) # nor has a MAC or IPv6 address,
    (?! [0-9]{4}-[0-9]{2}-[0-9]{2}T )                   # nor has a time.
    (?= .*[A-Za-z] ) .*[:|].
    """,
    re.VERBOSE | re.DOTALL,
)
_OF_INDEXES = {"id", "idx", "index", "indexe", "tag", "key", "entry", "ref", "dep", "registry"}
"""The stems of words which say that a key is an index."""
_OF_ANY_KEY = {"data", "entry", "key", "id", "val", "value", "obj", "object", "meta"}
"""The stems of words which do not say what a key is."""
_MANY_INDEXES = 10
_BY_CHANCE = 0.75
"""An unrelated family with keys for more of the dead members than this may be the real one."""
_OUTLIVING = 0.25
"""An expiring companion of a key, such as a copy, may outlive it for this share of the dead."""
_CHURN = 0.001
"""The share of keys that may come and go between two lookups."""


def is_random(member: bytes) -> bool:
    """Whether no other family would have this id by chance."""
    return bool(_RANDOM.search(member))


def look_of(member: bytes) -> tuple[bool, ...]:
    """What the members of one kind of index tend to share."""
    return member.isdigit(), b":" in member, is_random(member)


def mostly(test: Callable[[bytes], object], members: Iterable[bytes]) -> bool:
    some = list(itertools.islice(members, 200))
    return 2 * sum(1 for each in some if test(each)) > len(some)


def mostly_expire(live: dict[bytes, int]) -> bool:
    """Whether most of these PTTLs are those of keys that expire."""
    return mostly(lambda member: live[member] >= 0, live)


def are_related(pattern: str, template: Template) -> bool:
    """Whether the indexes' name has each word that says what the template's keys are.

    One shared word is not enough: `team:*:users` does not list `cart:user:{member}`, and what has
    dropped out of `cache:user:{member}` still exists.
    """
    ours = _stems(pattern)
    if template == WHOLE_KEY:
        return "key" in ours or "cache" in ours
    telling = [word for word in _stems(template.text) if len(word) > 1 and word not in _OF_ANY_KEY]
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
        is_chance = names_indexes or template in family.vanish_when_empty
        return are_related(family.pattern, template) and not is_chance

    likely = [template for template, live in ttls.items() if live and is_likely(template)]

    def is_refuted_by(template: Template, rival: Template) -> bool:
        """Whether the rival has keys for too many of the members that the template calls dead."""
        live, found = ttls[template], ttls[rival]
        saved = found.keys() - live.keys()
        if rival.prefix == template.prefix and rival.suffix.startswith(template.suffix):
            allowed = _OUTLIVING if all(found[each] >= 0 for each in saved) else 0
        elif rival in likely:
            allowed = 0
        else:  # An index that bears the very name of its keys leaves no such doubt.
            allowed = 1 if template in owned else _BY_CHANCE
        return len(saved) > allowed * (len(members) - len(live)) + _CHURN * len(live)

    for template in sorted(likely, key=lambda each: len(each.text)):
        if not any(is_refuted_by(template, rival) for rival in ttls):
            return None if template in family.vanish_when_empty else template
    return None


def belief(pattern: str, indexes: int, template: Template, live: dict[bytes, int]) -> Belief:
    """Judge the rule for the indexes of `pattern`, given the PTTLs of their live members' keys."""
    if _speaks_for_itself(template, live):
        return "yes"
    if not are_related(pattern, template):
        return "no"
    if not mostly(is_random, live):
        return "if they list most keys" if mostly_expire(live) else "no"
    look_like_indexes = (
        indexes >= _MANY_INDEXES
        or pattern.count(":") > 1
        or _OF_INDEXES.intersection(_stems(pattern))
    )
    return "yes" if look_like_indexes else "if they list most keys"


def lists_something_else(pattern: str, template: Template) -> bool:
    """Whether the name, though related to the keys', is that of a relation and not of an index.

    `user:*:following`, `user:followers:*` and `shop:ratings` are such names.
    """
    if template == WHOLE_KEY or not are_related(pattern, template):
        return False
    if pattern.endswith(":*") and pattern.count(":") <= template.prefix.count(b":") + 1:
        name, needs_plural = pattern.removesuffix(":*").rpartition(":")[2], True
    else:
        name = pattern.rpartition(":")[2]
        needs_plural = not pattern.encode().startswith(template.prefix + b"*")
    ends_in_a_value = "*" not in pattern and pattern.count(":") > 1  # As `people:city:athens` does.
    if "*" in name or ends_in_a_value:
        return False
    words = _stems(name)
    if _OF_INDEXES.intersection(words) or (words and _is_among(words[-1], _stems(template.text))):
        return False
    return _ends_in_plural(name) or not needs_plural


def _speaks_for_itself(template: Template, live: Collection[bytes]) -> bool:
    return template == WHOLE_KEY and mostly(_HAS_NAMESPACE.match, live)


def _ends_in_plural(name: str) -> bool:
    last = "".join(_WORDS.findall(name)[-1:]).lower()
    return len(last) > 3 and last.endswith("s") and not last.endswith(("ss", "us", "is"))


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
