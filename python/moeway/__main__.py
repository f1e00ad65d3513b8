"""`python -m moeway COMMAND`."""

import argparse
import importlib
import sys

import moeway

#: Each command's module, whose `main(argv)` returns the exit status, and its line of help.
COMMANDS = {
    "demo": ("moeway._cli.demo", "run one MoE layer, and check it against a dense computation"),
    "doctor": ("moeway._cli.doctor", "report what works here, and what to do about the rest"),
    "bench": ("moeway._cli.bench", "time moeway beside its peers"),
}


def main(argv: list[str]) -> int:
    """Runs the command that `argv` starts with."""
    parser = argparse.ArgumentParser(prog="python -m moeway")
    parser.add_argument("--version", action="version", version=f"moeway {moeway.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    return importlib.import_module(module).main(argv[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
