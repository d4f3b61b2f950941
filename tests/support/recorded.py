"""Cases recorded from FlowFabric's own functions. They are kept outside the repository.

    @pytest.mark.parametrize("case", [*OUR_CASES, *recorded.cases("expire/*.json")])

FFSCAN_RECORDED_CASES names their folder. Without it there are none, and a test that is left
with no parameters is not collected.
"""

import json
import os
from pathlib import Path

import pytest

VARIABLE = "FFSCAN_RECORDED_CASES"
FOLDER = Path(os.environ[VARIABLE]).resolve() if os.environ.get(VARIABLE) else None


def cases(pattern):
    """A pytest parameter for each file that matches, holding its parsed JSON."""
    if FOLDER is None:
        return []
    if not (paths := sorted(FOLDER.glob(pattern))):
        raise pytest.UsageError(f"{VARIABLE} is {FOLDER}, which has no {pattern}; fix or unset it")
    return [pytest.param(json.loads(p.read_bytes()), id=f"recorded-{p.stem}") for p in paths]
