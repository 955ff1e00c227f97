"""Operators in terms of simpler ones, for a backend that lacks them."""

from . import arithmetic, fourier, norms, recurrent, sampling, spatial  # noqa: F401 (they register themselves)
