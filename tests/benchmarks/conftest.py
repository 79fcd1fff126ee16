"""Run with nothing else on the machine: `tox -e bench`. Each group is ours beside its peers."""

import numpy as np
import pytest


@pytest.fixture
def make_boxes():
    """`count` boxes of assorted sizes in a 416-pixel image, with scores.

    `clustered` ones are near copies of a few, as a detector gives them.
    """

    def make(count, dtype=np.float32, seed=0, clustered=False):
        rng = np.random.default_rng(seed)
        size = np.exp(rng.uniform(np.log(8), np.log(200), (count, 2)))
        corner = rng.random((count, 2)) * (416 - size)
        if clustered:
            source = rng.integers(count // 25, size=count)
            size = size[source] * rng.uniform(0.8, 1.25, (count, 2))
            corner = corner[source] + size * rng.normal(0, 0.08, (count, 2))
        return np.concatenate([corner, corner + size], 1).astype(dtype), rng.random(count)

    return make


def pytest_terminal_summary(terminalreporter, config):
    """For each group, the medians, and how many times as long as the first each takes."""
    groups = {}
    for run in config._benchmarksession.benchmarks:
        groups.setdefault(run.group, {})[run.params["contender"]] = run
    terminalreporter.section("medians, side by side")
    for group, runs in groups.items():
        first = next(iter(runs.values())).stats.median
        cells = [
            f"{contender} {1e3 * run.stats.median:.4g} ms ({run.stats.median / first:.2f}×)"
            + "".join(f", {value:.4g} {unit}" for unit, value in run.extra_info.items())
            for contender, run in runs.items()
        ]
        terminalreporter.write_line(f"{group}: {'; '.join(cells)}")
