"""Every function and cast on the edges of its types, to the CPU's tolerances."""

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.ir.types import F32, F64, is_float
from strop.ops.elementwise import Cast
from tests.backends.cpu.codegen import samples, test_casts, test_functions
from tests.campaigns import seeds

TINY = np.finfo(F32).tiny * 2**24  # below this, the last digits of a number are subnormal
# A GPU's square root is not rounded correctly, and others build on it.
ULPS = {"sqrt": 2}


def on_device(device, jobs):
    """Each job is a function of the builder, and its inputs."""
    b, feeds = GraphBuilder(), []
    for number, (function, arrays) in enumerate(jobs):
        inputs = [b.input(f"x{len(feeds) + i}", x.shape, x.dtype) for i, x in enumerate(arrays)]
        b.output(f"y{number}", function(b, *inputs))
        feeds += arrays
    session = strop.Session(b.graph(), device=device, cache=False)
    assert session.devices == ("gpu",)
    return session(*feeds)


def is_tiny(x):
    """Many GPUs count subnormal numbers as zero."""
    return (x != 0) & (abs(x.astype(F64)) < TINY) if is_float(x.dtype) else np.zeros(x.shape, bool)


@pytest.mark.parametrize("dtype", [x for x in samples.ARITHMETIC if x != F64], ids=str)
def test_every_function(device, dtype, monkeypatch):
    monkeypatch.setattr(test_functions, "ULPS", test_functions.ULPS | ULPS)
    names, found = test_functions.names_for(dtype), []
    cases = [test_functions.case(name, dtype) for name in names]
    jobs = [(lambda b, *x, name=name: b.map(name, *x), inputs) for name, (inputs, _) in zip(names, cases, strict=True)]
    for name, (inputs, exact), got in zip(names, cases, on_device(device, jobs), strict=True):
        with np.errstate(all="ignore"):
            quotients = [inputs[0] / inputs[1]] if name == "floor_div" else []
            kept = ~np.any([is_tiny(x) for x in (*inputs, *quotients, exact)], 0)
        found += test_functions.complaint(name, [x[kept] for x in inputs], got[kept], exact[kept])
    assert not found, "\n".join(found)


@pytest.mark.slow
@seeds(1, 12)
def test_a_sample_of_casts(device, seed):
    casts = [cast for cast in test_casts.ALL if F64 not in cast[:2]]
    casts = [casts[i] for i in np.random.default_rng(seed).choice(len(casts), 80, replace=False)]
    jobs = [(lambda b, x, cast=cast: b.add(Cast(*cast[1:]), x), [test_casts.values_of(cast[0])]) for cast in casts]
    found = []
    for (source, dtype, saturate), got in zip(casts, on_device(device, jobs), strict=True):
        with np.errstate(all="ignore"):
            x = test_casts.values_of(source)
            got = np.where(is_tiny(x), Cast(dtype, saturate).evaluate(x), got)
        found += test_casts.complaint(source, dtype, saturate, got)
    assert not found, "\n".join(found)


def test_a_product_is_rounded_before_it_is_added(device):
    """A fused multiply-add would keep the lost digits, and a quantized model would give other integers."""
    x = np.random.default_rng(0).standard_normal(1000, F32)
    first, second = on_device(
        device, [(lambda b, x, y: x * x - y, [x, x * x]), (lambda b, x: b.map("round", x / 1e-6), [x])]
    )
    assert not first.any()
    np.testing.assert_array_equal(second, np.rint(x / F32.type(1e-6)))
