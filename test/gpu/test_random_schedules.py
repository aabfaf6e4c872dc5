"""Any manual schedule gives NumPy's result or a ScheduleError, and most give the result."""

from collections import Counter

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from support.random_schedules import Case

import fuser

MOST_REFUSED = 0.25


def test_random_schedules(device, examples):
    outcomes = Counter()

    @settings(
        max_examples=len(examples(40)),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(use_true_random=True))
    def run(random):
        case = Case(random)
        try:
            case.check(device)
            outcomes["ran"] += 1
        except fuser.ScheduleError:
            outcomes["refused"] += 1
        finally:
            note(str(case))

    run()
    print(dict(outcomes))
    assert outcomes["refused"] <= MOST_REFUSED * outcomes.total()
