import pytest

from tests.faults.scenarios import READ_REPLICAS, SCENARIOS, Stage, atomic_scenarios
from tests.support.scanning import pages_of, steps_of

CASES = [
    *(
        pytest.param(each, scan, False, id=f"{each.__name__}-{scan.__name__}")
        for each in SCENARIOS
        for scan in (pages_of, steps_of)
    ),
    *(
        pytest.param(each, pages_of, True, id=f"{each.__name__}-atomic")
        for each in atomic_scenarios()
    ),
]


@pytest.mark.parametrize(("scenario", "scan", "atomic"), CASES)
async def test_no_key_is_missed(stack, scenario, scan, atomic):
    stage = Stage(stack, scenario, atomic=atomic)
    read_from = "replica" if scenario in READ_REPLICAS else "primary"
    pages = await scan(
        stage.cluster, lambda _, page: stage.after_page(page.keys), count=100, read_from=read_from
    )
    assert (stage.played_out, pages[-1].state.complete, len(stage.missed)) == (True, True, 0)
    if any(each.slot_cursors for each in pages[0].state.passes) and scenario.__name__[0] in "egk":
        assert stage.duplicates <= 150
