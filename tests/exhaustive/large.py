"""The checks that take minutes, for `nox -s exhaustive`."""

import pytest

from tests.exhaustive.menus import MENUS
from tests.exhaustive.scripts import SCRIPTS
from tests.exhaustive.take_outs import RECORD, require_a_failure


@pytest.mark.parametrize("name", MENUS | SCRIPTS)
def test_many_moves(name, record_property):
    """A complete result is true, and one comes once the moves stop."""
    menu = (MENUS | SCRIPTS)[name]
    record_property("states", menu.explore(menu.large, to_the_end=menu.small))


@pytest.mark.parametrize("clause", RECORD["needed"])
def test_a_history_goes_wrong_without(clause):
    require_a_failure(clause)
