"""Costs that must not grow with what stays the same: state, loops, weights and masked attention.

Prints a Markdown table. With the path of a large ONNX model, it also compares that model's first load with ONNX
Runtime's.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import strop
from benchmarks.timing import in_turns

Row = tuple[str, str]

# The counter, a condition and a frame that changes, around what each loop does with the frame.
_LOOP = """g (float[256] x, int64 steps) => ({result} y) {{
    go = Constant<value = bool {{1}}>()
    {start}
    last, y = Loop("", go, x{carried}) <body = b (int64 i, bool c, float[256] h{taken})
        => (bool again, float[256] frame, {given} more) {{
        frame = Tanh(h)
        one = Constant<value = int64 {{1}}>()
        count = Add(i, one)
        again = Less(count, steps)
        more = {step}
    }}>
}}"""
_ROWS, _SEQUENCE = "float[n, 256]", "seq(float[256])"
_ZEROS = """axes = Constant<value = int64[1] {0}>() width = Shape(x) height = Unsqueeze(steps, axes)
    shape = Concat<axis = 0>(height, width) start = ConstantOfShape(shape)"""
# Each prints the seconds of a first load and the process's peak memory in kB.
_LOAD = """import sys, time, {module}
start = time.perf_counter()
{opening}
print(time.perf_counter() - start, next(x.split()[1] for x in open("/proc/self/status") if x.startswith("VmHWM")))"""
_STROP = _LOAD.format(module="strop", opening="strop.Session(sys.argv[1], cache=False)")
_ONNX_RUNTIME = _LOAD.format(module="onnxruntime", opening="onnxruntime.InferenceSession(sys.argv[1])")


def parsed(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> {text}')


def compared(first: Callable[[], object], second: Callable[[], object], rounds: int = 9) -> str:
    seconds = in_turns({"first": first, "second": second}, rounds)
    return against(*seconds.values())


def against(first: list[float], second: list[float]) -> str:
    ratio = statistics.median(a / b for a, b in zip(first, second, strict=True))
    return f"{statistics.median(first) * 1e3:,.4g} ms against {statistics.median(second) * 1e3:,.4g} ms: {ratio:.2f}×"


def variables() -> Iterator[Row]:
    def writing(rows: int) -> Callable[[], object]:
        b = strop.GraphBuilder()
        b.variable("table", b.constant(np.zeros((rows, 1024), np.float32)))
        table = b.scatter_nd(b.read("table"), b.input("place", [1, 1], "int64"), b.input("row", [1, 1024]))
        b.assign("table", table)
        b.output("y", table[0])
        return partial(strop.Session(b.graph(), cache=False), np.array([[7]]), np.ones((1, 1024), np.float32))

    yield "writing one row of a variable of 32,768, against one of 512", compared(writing(32768), writing(512))


def carrying(kind: str, start: str, step: str) -> str:
    return _LOOP.format(result=kind, start=start, carried=", start", taken=f", {kind} rows", given=kind, step=step)


def loops() -> Iterator[Row]:
    texts = {
        "stacks": _LOOP.format(
            result=_ROWS, start="", carried="", taken="", given="float[256]", step="Identity(frame)"
        ),
        "appends to a sequence": carrying(_SEQUENCE, "start = SequenceEmpty()", "SequenceInsert(rows, frame)"),
        "scatters": carrying(_ROWS, _ZEROS, "ScatterND(rows, place, frame)").replace(
            "more = Scatter", "place = Unsqueeze(i, axes) more = Scatter"
        ),
    }
    short, long = ({"x": np.ones(256, np.float32), "steps": np.array(steps)} for steps in (10_000, 100_000))
    for name, text in texts.items():
        model = parsed(text).SerializeToString()
        run = strop.Session(model, cache=False).run
        yield f"a loop that {name}: 100,000 trips against 10,000", compared(partial(run, long), partial(run, short), 3)
        if name == "stacks":
            theirs = partial(onnxruntime.InferenceSession(model).run, None, short)
            yield "those 10,000 trips, against ONNX Runtime", compared(partial(run, short), theirs)


def attention() -> Iterator[Row]:
    head = "g (float[1, 8, n, 64] q, float[1, 8, n, 64] k, float[1, 8, n, 64] v{}) => (float[1, 8, n, 64] y)"
    spelled = "t = Transpose<perm = [0, 1, 3, 2]>(k) s = MatMul(q, t) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)"
    x = np.random.default_rng(0).standard_normal((3, 1, 8, 2048, 64), np.float32) / 3
    causal, full = (
        strop.Session(parsed(head.format("") + f"{{ y = Attention<is_causal = {flag}>(q, k, v) }}"), cache=False)
        for flag in (1, 0)
    )
    yield "causal attention over 2,048 tokens, against full", compared(partial(causal, *x), partial(full, *x))
    masked = partial(strop.Session(parsed(head.format(", float[n, n] mask") + f"{{ {spelled} }}"), cache=False), *x)
    mask = np.triu(np.full((2048, 2048), np.finfo(np.float32).min), 1)
    yield "the same, spelled out with a mask as input", compared(partial(masked, mask), partial(masked, mask * 0))


def loaded(script: str, path: Path) -> tuple[float, float]:
    """Seconds, and the peak memory in MB."""
    seconds, kilobytes = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    return float(seconds), int(kilobytes) / 1024


def memory(folder: Path) -> Iterator[Row]:
    for layers in (48, 160):
        nodes = " ".join(f"m{i} = MatMul(a{i}, w{i}) a{i + 1} = Relu(m{i})" for i in range(layers))
        model = parsed(f"g (float[n, 2048] a0) => (float[n, 2048] a{layers}) {{ {nodes} }}")
        with (folder / "weights").open("wb") as file:
            for i in range(layers):
                tensor = model.graph.initializer.add(name=f"w{i}", data_type=onnx.TensorProto.FLOAT, dims=[2048, 2048])
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in {"location": "weights", "offset": file.tell(), "length": 4 << 22}.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(np.random.default_rng(i).random(1 << 22, np.float32).data)
        onnx.save(model, path := folder / "model.onnx")
        peak, size = loaded(_STROP, path)[1], 16 * layers
        yield f"peak memory of a first load, with {size:,} MB of weights", f"{peak:,.0f} MB: {peak / size:.2f}×"


def first_load(path: Path) -> Iterator[Row]:
    rounds = [(loaded(_STROP, path)[0], loaded(_ONNX_RUNTIME, path)[0]) for _ in range(5)]
    yield "the given model's first load, against ONNX Runtime's", against(*map(list, zip(*rounds, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    model = parser.parse_args().model
    print("| what | measured |", "|---|---|", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (variables(), loops(), attention(), memory(Path(folder)), first_load(model) if model else ()):
            for what, measured in rows:
                print(f"| {what} | {measured} |", flush=True)


if __name__ == "__main__":
    main()
