"""Runs one export in strop."""

from unittest import mock

import strop
from strop.backends.cpu import compiler
from tests.zoo import exports


def fault_of(folder):
    """What strop does wrong with the export, or None."""
    try:
        with mock.patch.object(compiler, "compile_graph", wraps=compiler.compile_graph) as compilations:
            session = strop.Session(next(folder.glob("model.*")), threads=1, cache=False)
            counts = []
            for number, case in enumerate(exports.cases_of(folder), 1):
                outputs = list(session.run(case.feeds).values())
                if (error := exports.distance(outputs, case.outputs)) > case.tolerance:
                    return f"run {number} is wrong by {error:.1e}, where {case.tolerance:.0e} is allowed"
                counts.append(compilations.call_count)
    except Exception as error:
        return f"{type(error).__name__}: {exports.one_line(error)}"
    assert counts[0], "compilations are not being counted"
    if counts[-1] > counts[0]:
        return f"it compiles again: {counts} compilations after each run"
    return None
