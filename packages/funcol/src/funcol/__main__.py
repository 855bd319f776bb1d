"""`python -m funcol` says what this machine would use, and `python -m funcol bench` how fast."""

import argparse
import sys

from funcol._command import bench, report
from funcol._errors import CollectiveError


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m funcol",
        description="Print the engine, instruction set and transport that this machine would use.",
    )
    commands = parser.add_subparsers(dest="command")
    bench.add_options(commands.add_parser("bench", help="print latency and bandwidth by size"))
    options = parser.parse_args()
    try:
        for line in bench.lines(options) if options.command else report.lines():
            print(line, flush=True)
    except CollectiveError as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
