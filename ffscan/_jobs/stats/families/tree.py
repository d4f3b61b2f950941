"""Naming shapes by walking them word by word, as a tree, and folding the words that vary.

The result depends on the set of shapes and not on their order.
"""

import collections
import re
from collections.abc import Iterable, Mapping

from ffscan._jobs.stats.families import crowds
from ffscan._jobs.stats.families.crowds import STEP, Leaf, Names, Step, Steps, Tails
from ffscan._jobs.stats.families.shapes import CROWD, GUESS, ID, joined, trimmed

_MAX_DEPTH = 40
_needs_judging = re.compile(rf"[\d{GUESS}]").search


def name(leaves: Iterable[Leaf]) -> Names:
    """The leaves by the shape of their family."""
    names = _name([(leaf.shape, leaf) for leaf in leaves], "", 0)
    return merged((trimmed(joined(shape)), leaves) for shape, leaves in names.items())


def _name(tails: Tails, before: str, depth: int) -> Names:
    """Name the tails that follow the text `before`."""
    if len(tails) == 1 and not _needs_judging(tails[0][0]):
        return {tails[0][0]: [tails[0][1]]}
    if depth > _MAX_DEPTH:
        return merged((tail and CROWD, [leaf]) for tail, leaf in tails)
    steps: Steps = collections.defaultdict(list)
    for tail, leaf in tails:
        word, separator, rest = STEP.findall(tail)[0]
        steps[word, separator].append((rest, leaf))

    def follow(step: Step) -> Names:
        if not step[1]:
            return {"": [leaf for _, leaf in steps[step]]}
        names = _name(steps[step], before + "".join(step), depth + 1)
        return merged((step[1] + tail, leaves) for tail, leaves in names.items())

    steps = _renamed(steps, crowds.numbered_words(steps, before))
    guesses = [step for step in steps if step[0].endswith((GUESS, CROWD))]
    steps = _renamed(steps, crowds.stems_of(guesses, ID, anywhere=True))
    steps = _renamed(steps, dict.fromkeys(crowds.free_text(steps, before), CROWD))
    sequels = {step: follow(step) for step in steps}
    if crowd := crowds.crowd_among(steps, sequels, before):
        words = crowds.stems_of(crowd, CROWD, anywhere=not before)
        steps = _renamed(steps, words)
        changed = {(word, step[1]) for step, word in words.items()}
        sequels = {step: follow(step) if step in changed else sequels[step] for step in steps}
    return merged(
        (joined(word + tail) if len(tail) > 1 else word + tail, leaves)
        for (word, _), names in sequels.items()
        for tail, leaves in names.items()
    )


def merged(pairs: Iterable[tuple[str, list[Leaf]]]) -> Names:
    names: Names = {}
    for shape, leaves in pairs:
        names.setdefault(shape, []).extend(leaves)
    return names


def _renamed(steps: Steps, words: Mapping[Step, str]) -> Steps:
    if not words:
        return steps
    renamed: Steps = {}
    for step, tails in steps.items():
        renamed.setdefault((words.get(step, step[0]), step[1]), []).extend(tails)
    return renamed
