"""The release of samegraph."""

VERSION = "0.1.0"
