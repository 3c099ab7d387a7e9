"""Tests here run on STROP_TEST_DEVICE. By default that is Mesa's software driver, which `.ci/run` installs."""

import functools
import random

import pytest

import strop
from tests.backends.cpu.kernels import cases
from tests.required import gpu_device


@pytest.fixture(scope="session")
def device():
    return gpu_device()


@pytest.fixture(autouse=True)
def any_tuning(device, request, monkeypatch):
    """Timing would choose the same few tunings every time, and takes long. Each test draws its own."""
    if "tunes" not in request.fixturenames:
        chance = random.Random(request.node.name)
        monkeypatch.setattr("strop.backends.gpu.tuning.Tuner.choose", lambda _, x, *others: chance.choice(x.tunings))


@pytest.fixture
def tunes():
    """Leaves the tuner as it is."""


@pytest.fixture
def on_gpu(device, monkeypatch):
    """Turns a test that was written for the CPU to the GPU. Gives the sessions that it has opened there."""
    sessions, opening = [], strop.Session.__init__

    @functools.wraps(opening)
    def opening_on_gpu(self, model, **options):
        if options.get("backend", "native") == "native":
            options["device"] = device
            sessions.append(self)
        opening(self, model, **options)

    monkeypatch.setattr(strop.Session, "__init__", opening_on_gpu)
    monkeypatch.setattr(cases, "guarded_runner", lambda session: None)
    return sessions
