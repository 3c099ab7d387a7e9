"""Checks the reader against PyTorch's own samples for its operators. It needs PyTorch:

    python-zoo -m tests.formats.pytorch.opinfo
    python-zoo -m tests.formats.pytorch.opinfo 'nn.*pool*' --share 1

A sample is traced as torch.export leaves it, as AOTAutograd does, in core operators, with its gradient, and perhaps
with symbolic sizes. An operator passes if every graph that holds it gives PyTorch's results. A share of the graphs is
compiled, and the rest are run on the reference back end.
"""

import argparse
import collections
import contextlib
import copy
import gc
import json
import logging
import random
import sys
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
from torch._decomp import core_aten_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import strop
from strop.builder import GraphBuilder
from strop.compat.pytorch.tracing import decompositions, fix_windows
from strop.formats.pytorch.read import live, read_program
from strop.formats.pytorch.read.program import Program
from strop.formats.pytorch.read.translation import missing

CORE_DECOMPOSITIONS = dict(core_aten_decompositions())
DTYPES = (torch.float32, torch.int64, torch.bool)
LEFT_OUT = (
    "sparse",
    "linalg.norm",  # of matrices, only the Frobenius norm is read
    "jiterator",  # for CUDA
    "as_strided.partial_views",  # it reads the memory around its input, which is an error in strop
)
# Only the shapes and types of these can be compared: their elements are random, or left unset.
UNSET = ("empty", "new_empty", "resize")
# Of equal elements, these may give the index of any.
TIED = ("topk", "sort", "argsort", "kthvalue", "max.reduction_with_dim", "min.reduction_with_dim")


def core_operators():
    packets = (
        getattr(torch.ops.aten, name.removeprefix("aten::").split(".")[0])
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    overloads = (getattr(packet, name) for packet in {*packets, torch.ops.aten.sym_size} for name in packet.overloads())
    return {op.overloadpacket.__name__ for op in overloads if torch.Tag.core in op.tags}


def as_function(info, sample):
    """The sample as a function of its tensors, which gives a list of tensors; and those tensors."""
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], tree)
        results = pytree.tree_leaves(info.op(first, *args, **kwargs))
        numbers = [torch.scalar_tensor(x) for x in results if isinstance(x, torch.SymInt | torch.SymFloat)]
        return [x for x in results if torch.is_tensor(x)] + numbers

    return function, [leaves[i] for i in places]


def gradient_of(function, wanted):
    def gradient(*tensors):
        with torch.enable_grad():
            tensors = [x.detach().requires_grad_(wants) for x, wants in zip(tensors, wanted, strict=True)]
            results = [y for y in function(*tensors) if y.requires_grad and not y.is_complex()]
            seeds = [torch.arange(y.numel()).view(y.shape).to(y.dtype).cos() for y in results]
            found = torch.autograd.grad(results, [x for x in tensors if x.requires_grad], seeds, allow_unused=True)
        return [x for x in found if x is not None]

    return gradient


def traces(function, tensors, *, symbolic):
    """Each form of the function that PyTorch can trace, with its results there."""
    wanted, core = [x.requires_grad for x in tensors], {"decomposition_table": CORE_DECOMPOSITIONS}
    forms = {"whole": (function, {"pre_dispatch": True}), "dispatched": (function, {}), "core": (function, core)}
    if symbolic:
        forms["symbolic"] = function, {**core, "tracing_mode": "symbolic"}
    if any(wanted):
        forms["gradient"] = gradient_of(function, wanted), {"decomposition_table": decompositions()}
    for form, (traced, options) in forms.items():
        try:
            inputs = [
                x.requires_grad_(wants and form == "core") for x, wants in zip(copies(tensors), wanted, strict=True)
            ]
            with enable_python_dispatcher() if form == "dispatched" else contextlib.nullcontext():
                module = make_fx(traced, _error_on_data_dependent_ops=False, **options)(*inputs)
            fix_windows(module)
            module.graph.eliminate_dead_code()
            module.recompile()
            expected = module(*copies(tensors))
        except Exception:
            continue
        yield form, module, expected


def copies(tensors):
    """With their strides, which some operators read."""
    return [
        torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        for x in tensors
    ]


def as_array(x):
    return live.array_of(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x)


def results_in_strop(body, tensors, native):
    b = GraphBuilder(keeps_composites=True)
    with np.errstate(all="ignore"):
        read_program(Program(body, {f"output {i}": x for i, x in enumerate(body.outputs)}), b)
    with strop.Session(b.graph(), backend="native" if native else "reference", threads=1, cache=False) as session:
        results = session.run(dict(zip(body.inputs, map(as_array, tensors), strict=True)))
    return list(results.values())[: len(body.outputs)]


def difference(got, expected, *, only_types):
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    if only_types or np.array_equal(got, expected):
        return None
    if expected.dtype.kind in "fV":
        got, expected = got.astype(float), expected.astype(float)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if np.allclose(got, expected, rtol=1e-4, atol=1e-5 * min(max(scale, 1), 1e3), equal_nan=True):
            return None
    place = np.flatnonzero(~np.isclose(got, expected, rtol=1e-4, atol=1e-5, equal_nan=True))[:3]
    return f"{got.ravel()[place]}, not {expected.ravel()[place]}"


def is_nearer_the_truth(module, tensors, index, got):
    """Whether it is PyTorch's own float32 that is off, as its result in float64 shows."""
    module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.nodes:
        node.args, node.kwargs = pytree.tree_map(
            lambda x: torch.float64 if x is torch.float32 else x, (node.args, node.kwargs)
        )
    module.recompile()
    try:
        precise = module(*(x.double() if x.is_floating_point() else x for x in copies(tensors)))[index]
    except RuntimeError:
        return False
    return precise.dtype == torch.float64 and not difference(got, as_array(precise.float()), only_types=False)


def fault_of(name, module, body, tensors, expected, native):
    is_random = any(
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        and ("attention" not in str(node.target) or any(type(x) is float and x for x in node.args))
        for node in module.graph.nodes
    )
    try:
        results = results_in_strop(body, tensors, native)
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:300]
    for index, (got, want) in enumerate(zip(results, expected, strict=True)):
        has_ties = name in TIED and want.dtype == torch.int64 and tensors[0].unique().numel() < tensors[0].numel()
        only_types = is_random or name.startswith(UNSET) or (has_ties and index == len(results) - 1)
        fault = difference(got, as_array(want), only_types=only_types)
        if fault and not is_nearer_the_truth(module, tensors, index, got):
            return f"result {index} is {fault}"
    return None


def check(info, options):
    """How many graphs held each operator, and the faults. Graphs with operators that strop lacks are only noted."""
    report = {"held": collections.Counter(), "graphs": 0, "compiled": 0, "faults": [], "missing": []}
    rng = random.Random(info.full_name)
    for dtype in (x for x in DTYPES if x in info.supported_dtypes("cpu")):
        differentiable = dtype.is_floating_point and info.supports_autograd
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=differentiable))
        most = options.samples if dtype.is_floating_point else options.samples // 4 + 1
        for number, sample in enumerate(rng.sample(samples, min(len(samples), most))):
            if report["missing"] and not report["graphs"]:
                return report
            function, tensors = as_function(info, sample)
            seen = set()
            if any(x.layout != torch.strided for x in tensors):
                continue
            for form, module, expected in traces(function, tensors, symbolic=number < options.symbolic):
                if module.code in seen or not expected or any(x.layout != torch.strided for x in expected):
                    continue
                seen.add(module.code)
                body = live.Walker().body(module)
                if absent := missing(body):
                    report["missing"] = sorted({*report["missing"], *absent})
                    continue
                held, native = sorted({call.target.split(".")[1] for call in body.walk()}), rng.random() < options.share
                report["held"].update(held)
                report["graphs"] += 1
                report["compiled"] += native
                if fault := fault_of(info.full_name, module, body, tensors, expected, native):
                    what = f"{form}{', compiled' * native}, {dtype}, {sample.summary()[12:200]}"
                    report["faults"].append({"form": form, "operators": held, "text": f"{what}: {fault}"})
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of OpInfos, perhaps with * and ?")
    parser.add_argument("--samples", type=int, default=1000, help="the most for each OpInfo and type")
    parser.add_argument("--symbolic", type=int, default=3, help="how many of those to trace with symbolic sizes too")
    parser.add_argument("--share", type=float, default=0.1, help="of the graphs, to compile")
    parser.add_argument("--keep", type=Path, help="a file of results. What has passed there is not run again")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    gc.freeze()  # the OpInfos are millions of objects
    reports = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    for info in op_db:
        name = info.full_name
        if not any(fnmatchcase(name, pattern) for pattern in options.patterns) or name.startswith(LEFT_OUT):
            continue
        if name not in reports or reports[name]["faults"]:
            reports[name] = report = check(info, options)
            for fault in report["faults"][:3]:
                print(f"FAILED {name} ({len(report['faults'])} of {report['graphs']}): {fault['text']}", flush=True)
            if options.keep:
                options.keep.write_text(json.dumps(reports))
    return summarise(reports)


def summarise(reports):
    core, held = core_operators(), {name for report in reports.values() for name in report["held"]}
    faults = [fault for report in reports.values() for fault in report["faults"]]
    failed = {name for fault in faults for name in fault["operators"]}
    graphs, compiled = (sum(report[key] for report in reports.values()) for key in ("graphs", "compiled"))
    print(f"{graphs} graphs of {len(reports)} OpInfos, {compiled} compiled, {len(faults)} failed")
    print(f"of {len(core)} core operators, {len(core & held - failed)} pass")
    print("in a graph that fails:", *sorted(core & failed))
    print("in no graph:", *sorted(core - held))
    return bool(faults) or not graphs


if __name__ == "__main__":
    sys.exit(main())
