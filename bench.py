#!/usr/bin/env python3
"""Benchmark one network across frameworks. Start with `python bench.py --help`."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.stderr.write("error: samegraph needs Python 3.11 or newer\n")
    sys.exit(2)

if __name__ == "__main__":
    try:
        from samegraph.bootstrap import launch_command

        sys.exit(launch_command(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
