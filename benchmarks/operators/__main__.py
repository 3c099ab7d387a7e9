"""Races each ONNX operator against ONNX Runtime and each TFLite one against LiteRT, and prints a Markdown table.

A case runs at a realistic size and at ten times that, and its answers are checked before it is timed. The exit status
is 1 if an answer is wrong, or if strop takes over twice its peer's time and 20 µs.
"""

import argparse
import statistics
import sys
from fnmatch import fnmatchcase

from benchmarks.operators import catalogue, racing
from benchmarks.operators.case import Case
from benchmarks.operators.racing import Result


def _is_chosen(case: Case, patterns: list[str]) -> bool:
    names = [case.format, *case.operators, *(name.rpartition(".")[2] for name in case.operators)]
    return not patterns or any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _verdict(case: Case, result: Result) -> str:
    if result.is_slow:
        return "excepted" if result.on_text and case.operators[0] in catalogue.ON_TEXT else "slow"
    return result.fault or ""


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", metavar="NAME", help="an operator, ONNX, TFLite, or a pattern: 'Reduce*'"
    )
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], metavar="N", help="by default, 1 and 10")
    parser.add_argument("--free", action="store_true", help="in ONNX, leave free the sizes that grow with the scale")
    parser.add_argument("--left-out", action="store_true", help="only list the operators without a case, and why")
    arguments = parser.parse_args()
    if arguments.left_out:
        for name in catalogue.without_a_case():
            print(f"{name}: {catalogue.reason_for(name) or 'no reason is given'}")
        return 0
    scales = [catalogue.cases(scale, free=arguments.free) for scale in arguments.scales]
    cases = [case for sizes in zip(*scales, strict=True) for case in sizes]
    if unknown := [x for x in arguments.patterns if not any(_is_chosen(case, [x]) for case in cases)]:
        parser.error(f"there is no case for {', '.join(unknown)}; see --left-out")

    print("| case | strop, µs | peer, µs | strop / peer | |\n|---|--:|--:|--:|---|")
    ratios, verdicts = [], []
    for case in (case for case in cases if _is_chosen(case, arguments.patterns)):
        result = racing.race(case)
        verdicts.append(_verdict(case, result))
        ratio = result.ours / result.theirs
        ratios += [] if result.fault else [ratio]
        print(
            f"| {case} | {result.ours * 1e6:.0f} | {result.theirs * 1e6:.0f} | {ratio:.2f} | {verdicts[-1]} |",
            flush=True,
        )
    slow, excepted, faults = verdicts.count("slow"), verdicts.count("excepted"), len(verdicts) - len(ratios)
    print(f"\n{len(verdicts)} races: {faults} faults, {slow} slow, {excepted} excepted.")
    if ratios:
        print(f"The geometric mean of strop / peer is {statistics.geometric_mean(ratios):.2f}.")
    return int(bool(slow or faults))


if __name__ == "__main__":
    sys.exit(main())
