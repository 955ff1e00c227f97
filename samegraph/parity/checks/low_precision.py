"""Checks a backend on the small files that are cut from a quantised or half-precision file.

A *step* is the distance between two neighbouring quantised values, which is the tensor's scale.
"""

import math
from dataclasses import replace

import numpy as np

from samegraph.backends.executable import ProgramBuilder
from samegraph.errors import Unsupported
from samegraph.graph.model import Array, Arrays, Node
from samegraph.parity.findings import Finding, compare
from samegraph.parity.observation import OUTPUT, outputs_of
from samegraph.parity.overflow import clipped_to_float16
from samegraph.parity.reference_data import Case, ReferenceData

# The mean error that is allowed, in steps. A wrong zero point gives 1, and truncation 0.25 to 0.5.
_MAX_BIAS = 0.1
# An engine that rounds twice is off by a step in a quarter of the elements: a deviation of 0.5.
# Allow the mean four times that deviation, over the square root of the number of elements.
_BIAS_BY_CHANCE = 2.0


class GroupChecker:
    """Runs the cases of single nodes and of groups, and remembers which nodes it could not run."""

    def __init__(self, builder: ProgramBuilder, data: ReferenceData) -> None:
        self._builder, self._data = builder, data
        self._checked: set[str] = set()
        self.refusals: dict[str, str] = {}
        """Why the backend did not run a case, by the names of the case's nodes."""

    def check(self, part: str) -> list[Finding]:
        """The findings of this part's cases. Those of a single node name it."""
        found = []
        for case in self._data.cases(part):
            try:
                outputs = outputs_of(self._builder.build(case.graph, case.source), case.inputs)
            except Unsupported as error:  # an engine may have a kernel only for the fused nodes
                self.refusals |= dict.fromkeys(case.nodes, str(error))
                continue
            self._checked.update(case.nodes)
            # The diagnosis describes the node later, from the file.
            node = None if part == "fusions" else Node(case.nodes[0], "", (), "")
            found += [replace(each, node=node) for each in compare_group(case, outputs)]
        # A QuantizeLinear or DequantizeLinear also runs in its neighbours' cases.
        if part == "conversions":
            self.refusals.clear()
        return found

    def unchecked(self) -> str | None:
        """Say which node ran in no case, if there is one."""
        for name, refusal in self.refusals.items():
            if name not in self._checked:
                return f"node {name} cannot be checked apart from the whole model: {refusal}"
        return None


def compare_group(case: Case, outputs: Arrays) -> list[Finding]:
    """Compare each output with the case's. A quantised one is compared in steps."""
    found = []
    for name, expected in case.expected[OUTPUT].items():
        actual = outputs[name]
        # Engines differ in whether a mask beyond float16's range becomes infinite.
        if actual.dtype == np.float16:
            actual, expected = (
                np.asarray(clipped_to_float16(x), np.float32) for x in (actual, expected)
            )
        if name in case.rounding.get("step", {}) and actual.shape == expected.shape:
            found.append(_in_steps(case, name, actual))
        else:
            found += compare(
                replace(case, expected={OUTPUT: {name: expected}}), {OUTPUT: {name: actual}}
            )
    return found


def _in_steps(case: Case, name: str, actual: Array) -> Finding:
    """Allow each element to be one step off, but not most of them in the same direction."""
    step, lowest, highest = (case.rounding[key][name] for key in ("step", "lowest", "highest"))
    values = actual.astype(np.float64)
    errors = values - values.clip(lowest, highest)
    steps = np.rint(errors / step)
    what = f"the output {name}"
    absolute = float(np.abs(errors).max())
    largest = float(np.abs(steps).max())
    if not largest <= 1:
        return Finding(None, "forward", what, largest, 1, absolute=absolute, unit="steps")
    # A wrong zero point shifts all values one way. A wrong scale moves them from or to the mean.
    side = np.sign(lowest - lowest.mean())
    bias = float(max(abs(steps.mean()), abs((steps * side).mean())))
    allowed = _MAX_BIAS + _BIAS_BY_CHANCE / math.sqrt(steps.size)
    return Finding(None, "forward", what, bias, allowed, absolute=absolute, unit="steps on average")
