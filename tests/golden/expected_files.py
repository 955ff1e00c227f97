"""Compares output with the files in `expected`. `UPDATE_GOLDEN=1` writes those files instead."""

import json
import os
from pathlib import Path

EXPECTED = Path(__file__).with_name("expected")


def expected_text(name, actual):
    if os.environ.get("UPDATE_GOLDEN"):
        (EXPECTED / name).write_bytes(actual.encode())
    return (EXPECTED / name).read_bytes().decode()


def expected_json(name, actual):
    return json.loads(expected_text(name, json.dumps(actual, indent=1) + "\n"))
