"""Runs the command line, as `python -m samegraph`."""

import sys

from samegraph.cli.main import main

sys.exit(main())
