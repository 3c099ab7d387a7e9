"""Control flow and lane operations of the vector language."""

import itertools
import operator
import random
from contextlib import suppress

import numpy as np
import pytest

from strop.backends.cpu.codegen.vectors import from_lanes, joined
from strop.ir.types import I32, I64
from tests.backends.cpu.codegen.harness import DISTINCT, NATIVE, Job, execute, name_of
from tests.campaigns import seeds

VARIABLES = 4


class Returned(Exception):
    pass


def statements(rng, depth):
    """A random program: each statement is a kind, three variables' numbers, a constant and a body."""
    kinds = ["compute", "copy", "constant", "either"] + ["when", "range", "while", "when", "leave"] * (depth > 0)
    return [
        (kind := rng.choice(kinds), *rng.choices(range(VARIABLES), k=3), rng.randint(1, 3),
         statements(rng, depth - 1) if kind in ("when", "range", "while", "leave") else None)
        for _ in range(rng.randint(1, 3))
    ]  # fmt: skip


def interpret(program, v):
    for kind, a, b, c, k, body in program:
        match kind:
            case "compute":
                v[a] = (v[b] * k + v[c] + 1) & 1023
            case "copy":
                v[a], v[b] = v[b], v[a]
            case "constant":
                v[a] = k
            case "either":
                v[a] = v[b] + k if v[a] & 1 else v[c]
            case "when" if v[a] < v[b]:
                interpret(body, v)
            case "range":
                for i in range(-1, (v[a] & 7) - 2, k):
                    v[b] += i + 1
                    interpret(body, v)
            case "while":
                for _ in range(v[a] & 3):
                    interpret(body, v)
            case "leave" if v[a] & 7 == k:
                interpret(body, v)
                raise Returned


def generate(program, f, v, finish):
    for kind, a, b, c, k, body in program:
        match kind:
            case "compute":
                v[a].value = (v[b].value * k + v[c].value + 1) & 1023
            case "copy":
                v[a].value, v[b].value = v[b].value, v[a].value
            case "constant":
                v[a].value = f.index(k)
            case "either":
                v[a].value = f.either(
                    (v[a].value & 1).differs(0), lambda b=b, k=k: v[b].value + k, lambda c=c: v[c].value
                )
            case "when":
                with f.when(v[a].value < v[b].value):
                    generate(body, f, v, finish)
            case "range":
                for i in f.range(-1, f.bind(v[a].value & 7, 0, 7) - 2, k, unroll=1 + c // 3):
                    v[b].value += i + 1
                    generate(body, f, v, finish)
            case "while":
                left = f.variable(v[a].value & 3)
                with f.as_long_as(lambda left=left: left.value > 0):
                    generate(body, f, v, finish)
                    left.value -= 1
            case "leave":
                with f.when((v[a].value & 7).equals(k)):
                    generate(body, f, v, finish)
                    finish()
                    f.leave()


def program_case(seed):
    rng = random.Random(seed)
    program, values = statements(rng, 3), [rng.randrange(1024) for _ in range(VARIABLES)]

    def body(f, start, result):
        variables = [f.variable(start[i]) for i in range(VARIABLES)]

        def finish():
            for i, variable in enumerate(variables):
                result[i] = variable.value

        generate(program, f, variables, finish)
        finish()

    job = Job(body, [np.array(values, I64), np.zeros(VARIABLES, I64)])
    with suppress(Returned):
        interpret(program, values)
    return job, values


@seeds(120, 2000, batch=500)
def test_random_programs_do_what_python_does(batch):
    jobs, wanted = zip(*map(program_case, batch), strict=True)
    np.testing.assert_array_equal(execute(NATIVE[0], jobs), wanted)


@pytest.mark.parametrize("symbolic", [False, True])
def test_range_visits_what_pythons_does(symbolic):
    def job(start, stop, step, unroll):
        def body(f, ends, visits):
            count = f.variable(0)
            limits = (f.bind(ends[0]), f.bind(ends[1])) if symbolic else (start, stop)
            for i in f.range(*limits, step, unroll=unroll):
                visits[f.bind(count.value)] = i
                count.value += 1

        return Job(body, [np.array([start, stop], I64), np.full(24, 99, I64)])

    cases = list(itertools.product([-3, 0, 5], [-9, 0, 1, 6, 17], [1, 3], [1, 2, 4]))
    for case, got in zip(cases, execute(NATIVE[0], [job(*case) for case in cases]), strict=True):
        assert got[got != 99].tolist() == list(range(*case[:3])), case


def test_grid_and_provided():
    def body(f, sizes, result):
        rows, columns = f.bind(sizes[0], 0), f.bind(sizes[1], 0)
        for i, j in f.grid([rows, columns]):
            with f.provided(j - i, 2 - j + i, i):
                result[i * columns + j] = 10 * i + j + 1

    (got,) = execute(NATIVE[0], [Job(body, [np.array([3, 5], I64), np.zeros((3, 5), I64)])])
    np.testing.assert_array_equal(got, np.triu(np.tril(np.add.outer([0, 10, 20], range(1, 6)), 2)))


@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_lane_operations(target):
    operations = [
        (lambda v: v.fold(operator.add), lambda x: [x.sum()]),
        (lambda v: v.shuffle(range(v.lanes)[::-1]), lambda x: x[::-1]),
        (lambda v: v.shuffle([v.lanes, 0, v.lanes - 1], v + 1), lambda x: [x[0] + 1, x[0], x[-1]]),
        (lambda v: v.shuffle(range(v.lanes), v + 1), lambda x: x),
        (lambda v: v.resized(6), lambda x: [*x, *[x[0]] * 6][:6]),
        (lambda v: joined(v, -v), lambda x: [*x, *-x]),
        (lambda v: joined(v, v[0] + 1), lambda x: [*x, x[0] + 1]),
        (lambda v: from_lanes([v[v.lanes - 1], v[0]]), lambda x: x[[-1, 0]]),
        (lambda v: v[0].broadcast(3), lambda x: [x[0]] * 3),
        (lambda v: v.f.any(v > 20).to(I32), lambda x: [(x > 20).any()]),
        (lambda v: (v[0] > 0).select(v, 7), lambda x: x),
    ]

    def job(operation, x, size):
        def body(f, source, result):
            result[f.lane(size)] = operation(source[f.lane(len(x))])

        return Job(body, [x, np.zeros(size, I32)])

    inputs = [np.arange(1, lanes + 1, dtype=I32) ** 2 for lanes in (1, 2, 5, 8, 19)]
    cases = [(operation, x, meaning(x)) for operation, meaning in operations for x in inputs]
    results = execute(target, [job(operation, x, len(wanted)) for operation, x, wanted in cases])
    assert [got.tolist() for got in results] == [list(wanted) for _, _, wanted in cases]


def test_a_quotient_does_not_trap_outside_the_branch_that_makes_it_safe():
    def body(f, numbers, result):
        a, b = f.bind(numbers[0], 0), numbers[1]
        with f.when(b > 0):
            result[0] = a // f.bind(b, 1)
        with f.when(b.differs(0)):
            result[1] = a // f.bind(b, 1)

    jobs = [Job(body, [np.array([7, b], I64), np.zeros(2, I64)]) for b in (2, 0)]
    np.testing.assert_array_equal(execute(NATIVE[0], jobs), [[3, 3], [0, 0]])
