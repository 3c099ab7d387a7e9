"""Times functions in turns. A shared machine's speed drifts, so only times from the same round are compared."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

WARM_UP_SECONDS = 0.01
BURST_SECONDS = 0.04


def wait_until_idle() -> None:
    """Thread pools spin for a while after a call, and would take cores from the next engine."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def _burst(run: Callable[[], object], seconds: float) -> float:
    """The median time of the calls that fill `seconds`. There is at least one."""
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        run()
        marks.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(marks))


def turn(run: Callable[[], object]) -> float:
    """The seconds that a call takes, once it is warm."""
    wait_until_idle()
    _burst(run, WARM_UP_SECONDS)
    return _burst(run, BURST_SECONDS)


def in_turns(runners: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """For each function, the seconds that a call took in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    order = list(runners)
    for _ in range(rounds):
        for name in order:
            seconds[name].append(turn(runners[name]))
        order = order[1:] + order[:1]
    return seconds
