import sys

from samegraph.cli.main import main

sys.exit(main())
