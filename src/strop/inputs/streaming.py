"""Runs a model on one window of sound after another."""

from collections.abc import Mapping, Sequence

import numpy as np

from strop.errors import InputError
from strop.inputs.arrays import as_arrays
from strop.inputs.feeds import Feed
from strop.ir.spec import Spec
from strop.ir.types import Array
from strop.session import Session


def parse_carries(texts: Sequence[str], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> dict[str, Spec]:
    """From each OUTPUT=INPUT, the input that the output becomes."""
    known = {f"{output.name}={x.name}": (output.name, x) for output in outputs for x in inputs}
    for text in texts:
        if text not in known:
            gives, takes = (", ".join(x.name for x in specs) for specs in (outputs, inputs))
            raise InputError(f"--carry {text}: write OUTPUT=INPUT. The outputs are {gives}; the inputs are {takes}")
    return dict(known[text] for text in texts)


def run_windows(session: Session, feeds: Mapping[str, Feed], carries: Mapping[str, Spec]) -> dict[str, Array]:
    """Each output stacked along a new first axis, except that one which is carried is given as it ends."""
    streams = {name: feed.array for name, feed in feeds.items() if feed.sample_rate}
    if len(counts := {len(windows) for windows in streams.values()}) != 1:
        raise InputError("the sounds differ in length" if counts else "--window needs a sound among the inputs")
    arrays = {x.name: _zeros(x) for x in carries.values()} | {name: feed.array for name, feed in feeds.items()}
    stacks: dict[str, list[Array]] = {x.name: [] for x in session.outputs if x.name not in carries}
    for number in range(counts.pop()):
        results = as_arrays(session.run(arrays | {name: windows[number] for name, windows in streams.items()}))
        arrays |= {x.name: results[output] for output, x in carries.items()}
        for name, stack in stacks.items():
            if stack and stack[0].shape != results[name].shape:
                raise InputError(f"output {name!r} changes its shape from one window to the next")
            stack.append(results[name])
    return results | {name: np.stack(stack) for name, stack in stacks.items()}


def _zeros(spec: Spec) -> Array:
    shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
    return spec.quantize(np.zeros(shape)) if spec.quantization else np.zeros(shape, spec.dtype)
