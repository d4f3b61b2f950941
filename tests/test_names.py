"""A class name has one meaning in all of ffscan."""

import ast
import collections
from pathlib import Path

import ffscan
import ffscan.aio

SOURCE = Path(ffscan.__file__).parent


def test_no_two_classes_share_a_name():
    """An underscore makes no other name. Only `ffscan.aio` may repeat one, for its public twin."""
    homes = collections.defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                is_twin = path.parent.name == "aio" and node.name in ffscan.aio.__all__
                if not is_twin:
                    homes[node.name.lstrip("_")].append(str(path.relative_to(SOURCE)))
    assert "Client" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
