"""Operators in terms of simpler ones, for a backend that lacks them."""

from . import (  # noqa: F401 (they register themselves)
    arithmetic,
    attention,
    fourier,
    norms,
    recurrent,
    sampling,
    spatial,
)
