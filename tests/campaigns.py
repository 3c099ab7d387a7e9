"""Seeded random tests: a fixed sample in every run, and many fresh seeds with `pytest --campaign`. A pytest plugin."""

import re
import secrets

import pytest


def seeds(sample, campaign, *, batch=None):
    """Runs a test for the seeds below `sample`, or in a campaign for `campaign` fresh ones.

    The test takes an argument `seed`. With `batch`, it takes `batch` instead: a range of at most so many seeds.
    """
    return pytest.mark.seeds.with_args(sample, campaign, batch)


def pytest_addoption(parser):
    parser.addoption("--campaign", action="store_true", help="run only the seeded tests, with many fresh seeds")
    parser.addoption("--seed", type=int, help="run only the seeded tests, with this seed or the batch that it begins")


def pytest_configure(config):
    config.addinivalue_line("markers", "seeds: a seeded random test, which takes part in campaigns")
    if config.option.campaign or config.option.seed is not None:
        config.option.markexpr = "seeds"
    from_controller = getattr(config, "workerinput", {})  # xdist's workers must all collect the same tests
    config.first_fresh_seed = from_controller.get("first_fresh_seed", secrets.randbelow(1 << 31))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["first_fresh_seed"] = node.config.first_fresh_seed


def pytest_generate_tests(metafunc):
    mark, config = metafunc.definition.get_closest_marker("seeds"), metafunc.config
    if not mark:
        return
    sample, campaign, batch = mark.args
    if config.option.seed is not None:
        chosen = range(config.option.seed, config.option.seed + (batch or 1))
    elif config.option.campaign:
        chosen = range(config.first_fresh_seed, config.first_fresh_seed + campaign)
    else:
        chosen = range(sample)
    if batch:
        batches = [chosen[start : start + batch] for start in range(0, len(chosen), batch)]
        metafunc.parametrize("batch", batches, ids=[f"seed={part.start}" for part in batches])
    else:
        metafunc.parametrize("seed", chosen, ids="seed={}".format)


def pytest_terminal_summary(terminalreporter, config):
    """The seed is read from the test's name, which is all that is left when a kernel has crashed its worker."""
    names = [report.nodeid for report in terminalreporter.getreports("failed") if "seed=" in report.nodeid]
    if config.option.campaign and names:
        terminalreporter.section("to repeat a failure")
        for name in names:
            seed = re.search(r"seed=(\d+)", name)[1]
            terminalreporter.line(f'python dev.py pytest --seed={seed} "{name}"')
