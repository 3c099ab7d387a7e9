"""Tries many mutants in a child process, which is replaced whenever one of them ends it or bloats it."""

import json
import multiprocessing
import random
import resource
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from tests.mutations import trial
from tests.mutations.mutants import mutant_of

_ROOM = 2 << 30  # of address space, beyond what the child starts with


def _confine():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if (pages := Path("/proc/self/statm")).exists():
        limit = int(pages.read_text().split()[0]) * resource.getpagesize() + _ROOM
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _work(name, seeds, share, folder, pipe):
    _confine()
    start = trial.peak_memory()
    for seed in seeds:
        mutant = mutant_of(name, seed)
        try:
            pipe.send((trial.attempt(mutant, folder, random.Random(seed).random() < share), None))
        except trial.Failure as failure:
            pipe.send(failure.args)
        if trial.peak_memory() - start > trial.LOAD_BYTES // 2:  # a high peak would hide the next one
            return


def _outcomes(name, seeds, share, folder):
    """For each seed, how far it got and None, or else a kind of failure and its particulars."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(seeds):
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(name, seeds[done:], share, folder, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            while True:
                yield ours.recv()
                done += 1
        except EOFError:
            child.join()
        if status := child.exitcode:
            yield f"the process ended with {signal.Signals(-status).name if status < 0 else status}", ""
            done += 1


def campaign(name, seeds, share):
    """The count of each outcome, and the seeds and particulars of each kind of failure."""
    mutant_of(name, 0)  # the originals are built once, and inherited
    counts, failures = Counter(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for seed, (kind, particulars) in zip(seeds, _outcomes(name, seeds, share, Path(folder)), strict=False):
            counts[kind if particulars is None else "failed"] += 1
            if particulars is not None:
                failures[kind].append((seed, particulars))
    return counts, failures


def assert_survives(name, seeds):
    """For a test, whose own process has threads and so cannot fork."""
    command = [sys.executable, "-m", "tests.mutations", name, f"--first={seeds.start}", f"--count={len(seeds)}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert 0.1 < counts["refused"] / len(seeds) < 0.9, "the mutations are too mild or too harsh to show much"
    assert counts["compiled"]
