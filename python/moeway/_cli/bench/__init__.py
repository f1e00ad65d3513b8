"""`python -m moeway bench`: moeway beside its peers, in one run."""

import argparse
import dataclasses
import importlib
import json
import sys
from pathlib import Path

from moeway._cli.bench import report
from moeway._cli.bench.workload import SHAPES, Options

#: Each case's module, whose `run(options)` yields tables, and its line of help.
CASES = {
    "threads": ("moeway._cli.bench.threads", "the CPU devices of one process"),
    "processes": ("moeway._cli.bench.processes", "two processes, beside Gloo and mpi4jax"),
    "put": ("moeway._cli.bench.put", "a 64 MiB put between two processes, beside a plain copy"),
    "hosts": ("moeway._cli.bench.hosts", "two hosts of two ranks, beside Gloo; a put beside TCP"),
    "overlap": ("moeway._cli.bench.overlap", "chunks= and meanwhile= over a slow link"),
    "scale": ("moeway._cli.bench.scale", "bytes, memory and planning time for up to 256 ranks"),
    "memory": ("moeway._cli.bench.memory", "the temporaries of DeepSeek-V3's layer on 64 ranks"),
    "balance": ("moeway._cli.bench.balance", "skewed routings with each way to bound memory"),
    "grouped": ("moeway._cli.bench.grouped", "grouped_matmul beside XLA, and with 8-bit weights"),
    "gpu": ("moeway._cli.bench.gpu", "each verb on the AMD GPUs, in GB/s and µs"),
}


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m moeway bench",
        description="Times a round trip of tokens through moeway and through its peers.",
        epilog="cases:\n" + "\n".join(f"  {name:<11}{text}" for name, (_, text) in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="case", help="what to run; all by default")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=7, help="the turns of each contender (7)")
    parser.add_argument(
        "--counts",
        action="store_true",
        help="with the gpu case: count on the emulator, and time nothing",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the threads case as SVG")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {args.rounds}")
    if args.counts and args.cases != ["gpu"]:
        parser.error("--counts is for the gpu case alone: python -m moeway bench gpu --counts")
    if args.chart and args.cases and "threads" not in args.cases:
        parser.error("--chart draws the threads case, which is not among those chosen")
    if args.chart and not args.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {args.chart.parent}")
    return args


def main(argv: list[str]) -> int:
    """Runs the cases. One that fails does not cost the others their results."""
    args = _parse(argv)
    options, machine = Options(args.shapes, args.rounds), report.machine()
    if not args.json:
        print(", ".join(f"{key}: {value}" for key, value in machine.items()), flush=True)
    tables, failures = [], []
    for name in args.cases or CASES:
        try:
            module = "moeway._cli.bench.counts" if args.counts else CASES[name][0]
            for table in importlib.import_module(module).run(options):
                tables.append(table)
                report.progress("")
                if not args.json:
                    print(f"\n{table}", flush=True)
        except RuntimeError as error:
            report.progress("")
            print(f"The {name} case failed: {error}", file=sys.stderr)
            failures.append(name)
    if args.json:
        found = {table.key: dataclasses.asdict(table) for table in tables}
        print(json.dumps({"machine": machine, "tables": found, "failed": failures}, indent=1))
    if args.chart and "threads" not in failures:
        from moeway._cli.bench import chart

        args.chart.write_text(chart.draw(tables, machine))
    return 1 if failures else 0
