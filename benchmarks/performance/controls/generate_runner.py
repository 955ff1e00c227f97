"""The runner that the environment names, with the generator that it names."""

import os

from samegraph.plugins import load_plugin

GENERATOR = os.environ["CONTROL_GENERATOR"]
_runner = load_plugin(os.environ["CONTROL_RUNNER"])
configure, create = _runner.configure, _runner.create
