"""A script for each fault in docs/reference/engine-faults.md. None of them imports samegraph.

Each works out the right value by hand, has a second source confirm it, and then runs the engine.
It exits with 1 if the engine is wrong, 0 if it is right, and 2 if the sources disagree.
"""
