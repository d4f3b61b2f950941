"""No history within the bounds makes the real core wrong. docs/checking.md has the bounds."""

import pytest

from tests.exhaustive.menus import MENUS
from tests.exhaustive.scripts import SCRIPTS
from tests.exhaustive.take_outs import CLAUSES, RECORD, require_a_failure


@pytest.mark.parametrize("name", MENUS)
def test_few_moves(name):
    """A complete result is true, and one comes once the moves stop."""
    menu = MENUS[name]
    assert menu.explore(menu.small, to_the_end=menu.small) > 0


@pytest.mark.parametrize(
    "name",
    [
        "full, a slot jumps and returns",
        "full, a trip without counts",
        "a trip between two failovers",
        "an importer takes the slot and is cut off",
        "the target is silent, and another node imports",
    ],
)
def test_a_script_hides_no_key(name):
    script = SCRIPTS[f"script: {name}"]
    assert script.explore(script.large, to_the_end=0) > 0


def test_every_clause_of_the_rule_is_accounted_for():
    """A new clause needs a line in clauses.toml, with a menu or script that fails without it."""
    recorded = [clause for group in RECORD.values() for clause in group]
    assert sorted(recorded) == sorted(CLAUSES)


@pytest.mark.parametrize(
    "clause",
    [
        "is_same_reign: before.stream == after.stream",
        "check_epoch: node.process == current.process",
        "clears: node.arrivals == doubt.arrivals",
        "still: later[node.id].owned",
        "astray: importing - unheard",
    ],
)
def test_a_history_goes_wrong_without(clause):
    require_a_failure(clause)
