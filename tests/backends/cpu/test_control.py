"""Branches, loops, variables, sizes that depend on data, and the ways that a run can fail."""

import itertools

import numpy as np
import pytest

import strop
from strop import InputError
from strop.backends.cpu.codegen import parallel
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.ops.foreign import PYTHON_FUNCTIONS
from tests.backends.cpu.kernels.cases import Case, assert_same, compare, program_of
from tests.campaigns import seeds

VECTORS = [np.arange(n, dtype=np.float32) - 2 for n in (0, 1, 7, 300)]


@pytest.fixture
def b():
    return GraphBuilder()


def finished(b, *outputs):
    for number, y in enumerate(outputs):
        b.output(f"y{number}", y)
    return b.graph()


def with_trips(b):
    """A vector, and a count from data."""
    return b.input("x", ["n"]), *b.dims(b.input("trips", [], "int64"))


def check_loop(b, *outputs):
    compare(finished(b, *outputs), [[x, trips] for x in VECTORS for trips in (-1, 0, 1, 2, 5)])


def test_nested_branches_with_results_of_different_sizes(b):
    x, first, second = b.input("x", ["n"]), b.input("first", [], bool), b.input("second", [], bool)

    def inner():
        return [*b.branch(second, lambda: [b.concat([x, x * 2])], lambda: [b.gather(x, b.true_positions(x > 0))]), x]

    y, z = b.branch(first, inner, lambda: [b.constant([1.0, 2.0]), -x])
    graph = finished(b, y, b.softmax(z) + b.sum(y), b.cumulate("add", y, 0))
    compare(graph, [[x, p, q] for x in VECTORS[1:] for p in (False, True) for q in (False, True)])


def test_carried_values_that_swap_repeat_or_stay(b):
    x, trips = with_trips(b)
    check_loop(b, *b.loop(lambda i, p, q, r, s, t: Step([q, p + q, r, q, x]), [x, x * 2, x, -x, x + 1], limit=trips))


def test_stacks(b):
    x, trips = with_trips(b)

    def body(i, total):
        following = b.flip(total, 0) + b.tensor(i, "float32")
        return Step([following], [following, total, b.tensor(i), x, b.constant([1, 2, 3], "int8")])

    check_loop(b, *b.loop(body, [x], limit=trips))


def test_carried_values_that_grow_shrink_and_swap(b):
    x, trips = with_trips(b)

    def body(i, growing, shrinking, other, total):
        return Step([b.concat([shrinking + 1, growing, growing]), other[1:], shrinking, total + b.sum(growing)])

    results = b.loop(body, [x, x * 2, b.concat([x, x]), b.tensor(0.0)], limit=trips)
    check_loop(b, *results, b.cumulate("add", results[0], 0))


def test_a_while_loop_stacks_as_many_as_it_ran(b):
    start = b.input("start", [], "int64")

    def collatz(i, n):
        (following,) = b.branch(n % 2 > 0, lambda: [3 * n + 1], lambda: [n // 2])
        return Step([following], [n], go=following > 1)

    session = compare(finished(b, *b.loop(collatz, [start], go=start > 1)), [[1], [6], [27]])
    assert session(6)[1].tolist() == [6, 3, 10, 5, 16, 8, 4, 2]


def test_an_inner_loop_whose_length_is_the_outer_iteration(b):
    x, trips = with_trips(b)

    def outer(i, seen, total):
        total, stack = b.loop(lambda j, y: Step([y * 0.5 + x], [b.sum(y)]), [total], limit=i)
        return Step([b.concat([seen, stack]), total])

    check_loop(b, *b.loop(outer, [b.constant([], "float32"), x], limit=trips))


def test_a_loop_that_fills_a_tensor_row_by_row(b):
    x, trips = with_trips(b)

    def body(i, table):
        return Step([b.scatter_nd(table, b.tensor([i % 3])[None], (b.sum(table, 0) + x)[None])], [table])

    check_loop(b, *b.loop(body, [b.full([3, x.size], 1.0)], limit=trips))


@seeds(4, 32)
def test_random_nests(seed):
    c = Case(seed)
    b = c.b

    def step(x, y, depth):
        def loop():
            (limit,) = b.dims(c.pick(*limits))
            return b.loop(lambda i, p, q: Step(step(p, q, depth - 1)), [x, y], limit=limit)

        simple = (
            lambda: [y, b.map("tanh", x + b.sum(y) / 99)],
            lambda: [b.concat([y[:5], x]), y],
            lambda: [b.gather(x, b.true_positions(x > -0.5)), b.cumulate("max", y, 0)],
            lambda: [x[1:], b.flip(y, 0)],
        )
        nested = (
            loop,
            lambda: b.branch(b.sum(x) > 0, lambda: step(x, y, depth - 1), lambda: step(y, x, depth - 1)),
            lambda: step(*step(x, y, depth - 1), depth - 1),
        )
        return c.pick(*(nested if depth else simple))()

    limits = [c.input([], "int64", fill=lambda shape, run: c.pick(0, 1, 2, 3)) for _ in range(2)]
    c.check(*step(c.input([c.symbol(0, 9, 70)]), c.input([c.size(1, 33)]), c.pick(2, 3)))


def test_sizes_from_data(b):
    x = b.input("x", ["n", 3], "int32")
    first, inverse, counts = b.unique(x)
    graph = finished(b, b.nonzero(x), b.gather(x, first), inverse, counts, b.range(0, b.sum(x), 2))
    compare(graph, [[np.random.default_rng(n).integers(0, 2, [n, 3], np.int32)] for n in (0, 1, 500, 4)])


def counter(b):
    b.variable("count", b.tensor(0))
    b.assign("count", b.read("count") + 1)
    return b.read("count")


def test_variables_assigned_in_branches_and_loops(b, backend):
    (trips,), flag = b.dims(b.input("trips", [], "int64")), b.input("flag", [], bool)
    b.variable("a", b.constant([1, 2]))
    b.variable("b", b.constant([10, 20]))
    before = b.read("a")

    def swap():
        a, other = b.read("a"), b.read("b")
        b.assign("a", other)
        b.assign("b", b.flip(a, 0))
        return []

    b.loop(lambda i: Step(b.branch(flag, swap, list)), [], limit=trips)
    session = strop.Session(finished(b, before), backend=backend)
    calls = [(1, True), (3, False), (0, True), (2, True), (1, True), (0, False)]
    assert [session(*call).tolist() for call in calls] == [[1, 2], [10, 20], [10, 20], [10, 20], [20, 10], [1, 2]]


def test_a_run_that_outgrows_the_arena_changes_the_state_once(b):
    count, (size,) = counter(b), b.dims(b.input("size", [], "int64"), low=0)
    session = strop.Session(finished(b, b.cumulate("add", b.full([size], count), 0)))
    for number, size in enumerate([1, 1000, 3, 1_000_000], 1):
        np.testing.assert_array_equal(session(size), np.arange(1, size + 1) * number)


def scatter(b, x, i):
    return b.scatter_nd(x, i[:, None], b.cast(i, x.dtype))


FAILURES = {
    "gather": (lambda b, x, i: b.gather(x, i), [4, -5, 2**62, -(2**63)], "an index is out of range"),
    "gather_elements": (lambda b, x, i: b.gather_elements(x, i), [4, 2**32], "an index is out of range"),
    "gather_nd": (lambda b, x, i: b.gather_nd(x, i[:, None]), [-5], "an index is out of range"),
    "gather_in_a_sum": (lambda b, x, i: b.sum(b.gather(x, i)), [4], "an index is out of range"),
    "scatter": (scatter, [4, -5, 2**40], "an index is out of range"),
    "divide": (lambda b, x, i: x[0] / i, [0], "integer division by zero"),
    "modulo_after_a_sum": (lambda b, x, i: b.cumulate("add", i, 0) % i, [0], "integer division by zero"),
    "require": (lambda b, x, i: b.require(i, i < 3, "too {large}"), [3], "too {large}"),
    "size": (lambda b, x, i: b.iota(*b.dims(i[-1], low=0)), [-1, 2**40], "a size must lie between"),
    "guard": (lambda b, x, i: b.narrow(x, 0, *b.dims(i[-1]), 2), [3, -1], "does not fit an axis of size 4"),
    "in_a_loop": (
        lambda b, x, i: b.loop(lambda _, y: Step([b.gather(y, i)]), [x], limit=3)[0],
        [10**6],
        "out of range",
    ),
}


@pytest.mark.parametrize("name", FAILURES)
def test_bad_data_names_the_node_and_leaves_the_state(b, name, backend):
    build, bad_values, message = FAILURES[name]
    count, x, indices = counter(b), b.input("x", [4], "int64"), b.input("indices", ["n"], "int64")
    with b.at("node 7 'culprit'"):
        y = build(b, x, indices)
    session, runs = strop.Session(finished(b, count, y), backend=backend, threads=2), 0
    for size in (3, 100_003):
        for bad in bad_values:
            with pytest.raises(InputError, match=f"^node 7 'culprit': .*{message}"):
                session([1, 2, 3, 4], np.append(np.ones(size, np.int64), bad))
            assert session([1, 2, 3, 4], [1, 2, 1])[0] == (runs := runs + 1)


@pytest.mark.parametrize("name", ["gather", "gather_elements", "gather_nd", "gather_in_a_sum", "scatter", "in_a_loop"])
def test_a_bad_index_is_named_with_its_bound_and_its_input(b, name, backend):
    x, ids = b.input("x", ["m"], "int64"), b.input("token {ids}", ["n"], "int64")
    computed = ids if name == "in_a_loop" else b.cast(b.cast(ids, "int32"), "int64") * 2 - ids
    session = strop.Session(finished(b, FAILURES[name][0](b, x, computed)), backend=backend, threads=2)
    for size, place, bad in [(1, 0, 7), (37, 5, -8), (37, 36, 70), (100_003, 77_777, 2**30)]:
        indices = np.zeros(size, np.int64)
        indices[place] = bad
        with pytest.raises(InputError, match=rf"range: {bad}, for an axis of size 7\. .* from 'token {{ids}}'$"):
            session(np.arange(7), indices)


def test_what_is_not_taken_cannot_fail(b):
    x, divisor = b.input("x", ["n"], "int32"), b.input("divisor", [], "int32")
    (y,) = b.branch(divisor > 0, lambda: [b.reshape(x / divisor, [2, 3])[0]], lambda: [x])
    padded = b.pad(x / x, [2], [9])
    runs = [[np.arange(1, n, dtype=np.int32), np.int32(d)] for n in (7, 8) for d in (0, 2)]
    compare(finished(b, y, padded), runs, refused=[3])


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_the_smallest_integer_divided_by_minus_one(b, dtype):
    x, y = b.input("x", [19], dtype), b.input("y", [19], dtype)
    graph = finished(b, x / y, x // y, x % y, b.map("rem", x, y), x / -1, x % -1)
    compare(graph, [[np.full(19, np.iinfo(dtype).min, dtype), np.full(19, -1, dtype)]])


@pytest.mark.parametrize("sizes", [(2**31 - 1,) * 3, (2**30, 2**30, 4), (2**22, 2**22, 1)])
@pytest.mark.parametrize("from_data", [False, True])
def test_a_tensor_too_large_for_any_memory(b, sizes, from_data):
    given = [b.input(f"x{i}", [] if from_data else [f"n{i}", 0], "int64") for i in range(3)]
    shape = [b.dims(x, low=0)[0] if from_data else x.shape[0] for x in given]
    session = strop.Session(finished(b, b.cumulate("add", b.full(shape, 1.0), 0)))

    def run(sizes):
        return session(*(n if from_data else np.empty([n, 0], np.int64) for n in sizes))

    with pytest.raises(InputError, match="memory"):
        run(sizes)
    assert run([2, 1, 1]).ravel().tolist() == [1, 2]


@pytest.mark.parametrize("size", [2**21, 2**21 + 10**5, 3 * 10**6, 5 * 10**6])
def test_sizes_that_would_wrap_around(b, size):
    (n,) = b.dims(b.input("n", [], "int64"), low=0)
    square = b.cumulate("add", b.full([n, n], 1.0), 0)
    cube = b.cumulate("add", b.expand(square, [n, n, n]), 0)
    with pytest.raises(InputError, match="too large for any memory"):
        strop.Session(finished(b, b.sum(cube * cube)))(size)


def test_results_of_python_calls_last_through_loops_and_branches(b, monkeypatch):
    monkeypatch.setitem(PYTHON_FUNCTIONS, "longer", lambda x: (np.append(x, np.float32(x.size))[::-1], x.sum()))
    x, trips = with_trips(b)

    def longer(y):
        return b.callback("longer", [y], [("float32", [None]), ("float32", [])])

    def body(i, y, older):
        following, total = b.branch(b.tensor(i % 3) > 0, lambda: longer(y), lambda: longer(older))
        return Step([following, y], [total])

    graph = finished(b, *b.loop(body, [x, longer(x)[0]], limit=trips))
    native, reference = (strop.Session(graph, backend=name) for name in ("native", "reference"))
    for x, trips in itertools.product(VECTORS, (0, 1, 40)):
        assert_same(native(x, trips), reference(x, trips), 0)


def test_control_flow_never_calls_python(b):
    x, trips = with_trips(b)
    (y,) = b.loop(lambda i, y: Step(b.branch(b.sum(y) > 0, lambda: [y[1:]], lambda: [-y])), [x], limit=trips)
    assert not program_of(strop.Session(finished(b, y, b.nonzero(y)))).callbacks


@pytest.mark.parametrize("inside_a_branch", [False, True])
def test_a_size_is_still_checked_when_a_rewrite_leaves_it_unused(b, backend, inside_a_branch):
    x, count = b.input("x", [8]), b.input("count", [], "int64")

    def first_two():
        return [b.narrow(b.narrow(x, 0, 0, *b.dims(count, low=0)), 0, 0, 2)]

    b.output("y", *(b.branch(count >= 0, first_two, lambda: [x[6:]]) if inside_a_branch else first_two()))
    session, values = strop.Session(b.graph(), backend=backend), np.arange(8, dtype=np.float32)
    assert session(values, np.array(3)).tolist() == [0, 1]
    for wrong in (1, 9):
        with pytest.raises(InputError, match="does not fit an axis"):
            session(values, np.array(wrong))


@pytest.mark.parametrize(("width", "optimized"), [(8, True), (512, False)])
def test_steps_are_optimized_only_where_their_kernels_are_brief(monkeypatch, width, optimized):
    levels, send = [], parallel.ParallelModule._send

    def watched(module, end, *, optimized=True):
        levels.append(optimized)
        send(module, end, optimized=optimized)

    monkeypatch.setattr(parallel.ParallelModule, "_send", watched)
    c = Case(0)
    x, weights = c.input([4, width]), c.noise([width, width])
    for _ in range(40):
        x = c.b.softmax(x @ weights, 1)
    c.check(x)
    assert all(levels) == optimized


def test_a_long_list_of_steps_is_compiled_without_optimizing(monkeypatch):
    monkeypatch.setattr(parallel, "_LONGEST_OPTIMIZED", 0)
    c = Case(0)
    x = c.input([c.symbol(1, 7, 300), 8])
    c.check(*c.b.branch(c.input([], "bool"), lambda: [c.b.softmax(x, 0)], lambda: [x @ c.noise([8, 8])]))
