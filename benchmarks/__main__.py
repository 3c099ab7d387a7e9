"""Races strop against ONNX Runtime, OpenVINO and LiteRT, and prints a Markdown table.

Each engine's answer is checked before it is timed. The exit status is 1 if strop's is wrong.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import report, suites
from benchmarks.race import race
from benchmarks.work import operations
from strop.backends.cpu.roofline import peak_gflops


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    choices = f"a suite ({', '.join(suites.SUITES)}), a model, or a part of models' names; by default, full"
    parser.add_argument("patterns", nargs="*", default=["full"], metavar="PATTERN", help=choices)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], metavar="N", help="by default, 1 and 2")
    parser.add_argument("--rounds", type=int, default=15, metavar="N", help="turns for each engine; by default, 15")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save every round's times")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios, as .svg or .png")
    arguments = parser.parse_args()
    if min(arguments.rounds, *arguments.threads) < 1:
        parser.error("rounds and threads must be at least 1")
    try:
        cases = suites.select(arguments.patterns)
    except LookupError as error:
        parser.error(str(error))

    peaks = {threads: peak_gflops(threads) for threads in arguments.threads}
    rows = []
    print(report.header())
    for name, open_case in cases.items():
        case = open_case()
        peaks = {threads: max(peak, peak_gflops(threads)) for threads, peak in peaks.items()}  # noise only lowers it
        races = {threads: race(case, threads, arguments.rounds) for threads in peaks}
        work = operations(case) if any("strop" in result.seconds for result in races.values()) else None
        group = report.group_of(suites.is_transformer(name), races[min(races)])
        for threads, result in races.items():
            rows.append(report.Row(name, group, threads, result, work, peaks[threads]))
            print(report.line(rows[-1]), flush=True)
    print("", *report.summary(rows), sep="\n")

    if arguments.json:
        results = {"geometric_means": report.geometric_means(rows), "rows": [row.as_json() for row in rows]}
        arguments.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    if arguments.chart:
        report.draw(rows, arguments.chart)
    return int(any("strop" in row.race.faults for row in rows))


if __name__ == "__main__":
    sys.exit(main())
