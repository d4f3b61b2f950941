"""No history within the bounds makes the real core wrong. docs/checking.md has the bounds."""

import pytest

from tests.exhaustive.menus import MENUS


@pytest.mark.parametrize("name", MENUS)
def test_few_moves(name):
    """A complete result is true, and one comes once the moves stop."""
    menu = MENUS[name]
    assert menu.explore(menu.small, to_the_end=menu.small) > 0
