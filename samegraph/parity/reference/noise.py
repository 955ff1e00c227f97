"""Sets the error bounds, from measurements of how much rounding changes each result.

A result's noise is how far it moves between float32 runs whose inputs and weights differ by a few
roundings. Its bound is a multiple of that noise. One *rounding* is a relative error of 2**-24 in
float32, and more in a *narrow* precision (tf32, fp16 or bf16). A tensor's *floor* is the minimum
divisor of its relative error, and its *exponents* give each element a scale (`parity/scales.py`).

The distance between the float32 and float64 results widens only a whole program's bounds, and only
up to `_MAX_SYSTEMATIC_BOUND`. Otherwise a fault in PyTorch, which computes both, would widen the
bounds that should catch it.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.config.precisions import is_narrow, roundoff
from samegraph.enums import Precision
from samegraph.graph.edges import producers_of
from samegraph.graph.flow import differentiable_inputs
from samegraph.graph.model import Array, Arrays, Graph, Node
from samegraph.parity import perturbation, sums
from samegraph.parity.distance import MAX_USEFUL_BOUND, MIN_BOUND, ROUNDOFF, norm, relative_error
from samegraph.parity.findings import errors_between
from samegraph.parity.observation import GRADIENT, OUTPUT, Observation, observe
from samegraph.parity.perturbation import Perturbed, perturbable_values, perturbed, random_changes
from samegraph.parity.reference import ranges
from samegraph.parity.reference.node_by_node import NodeByNodeRunner, operands_by_node
from samegraph.parity.reference_data import Bounds, Case
from samegraph.parity.scales import element_exponents

# A bound allows these multiples of the noise, and of the jump that flipped decisions cause.
_NOISE_MULTIPLE, _JUMP_MULTIPLE = 5, 2
# For a narrow precision: the perturbation and the minimum bound, in roundings of that precision.
_NARROW_SIZE, _NARROW_ROUNDINGS = 0.5, 8
# A float64 bound, as a fraction of the float32 bound.
_FLOAT64_SHARE = 2.0**-15
# How many pairs of oppositely perturbed runs measure a whole program's noise.
_PROGRAM_PAIRS = 3
# Enlarge a whole program's perturbations by this factor, so that they flip every decision (such as
# which value is a maximum) that rounding could flip.
_EXAGGERATION = 4
# An element's error may be this many times its own measured noise. Nodes get more, because their
# one perturbed run underestimates the noise more than a program's six runs do.
_NODE_ELEMENT_MULTIPLE, _PROGRAM_ELEMENT_MULTIPLE = 256, 64
# The fraction of a node's elements whose scale may have come out small only by chance.
_SMALL_BY_CHANCE = 1e-3
# The relative error that is assumed for cuDNN's Winograd convolutions.
_WINOGRAD_ERROR = 4e-3
# The widest bound that a systematic error, which is the same in every float32 run, can justify.
_MAX_SYSTEMATIC_BOUND = 1e-3


def bound_for(noise: float, least: float = MIN_BOUND) -> float:
    """The error to allow in a tensor with this much rounding noise."""
    return max(_NOISE_MULTIPLE * noise, least)


def with_node_bounds(
    builder: ProgramBuilder, case: Case, device: str, precision: Precision = Precision.FP32
) -> Case:
    """Set the bounds of a graph of unconnected nodes, from one perturbed run.

    Each tensor gets its own bound, since a node can be ill-conditioned. Batch norm is, for example,
    when its input has a large mean.
    """
    graph, inputs = case.graph, case.inputs
    executable = builder.build(graph)
    # The second number separates this random stream from those of the other checks.
    random = np.random.default_rng([builder.target.seed, 4])
    # Perturb only the inputs of differentiable nodes. Flipping the result of a comparison or a
    # Floor would say nothing about noise.
    smooth = {x for node in graph.nodes if differentiable_inputs(graph, node) for x in node.inputs}
    leaves = perturbable_values(graph, inputs)
    size, least = size_and_least_bound(precision)
    plain = observe(executable, inputs)
    changed = perturbed({name: x for name, x in leaves.items() if name in smooth}, size, random)
    moved = _observe_changed(executable, inputs, changed)
    del changed
    # Map each tensor to its node. It has only one, since the nodes are unconnected.
    owners = {name: node for node in graph.nodes for name in node.inputs} | producers_of(graph)
    inexact = {name for x in _winograd_nodes(graph, device) for name in (x.output, *x.inputs[:2])}
    operands = graph.weights | inputs
    for_variances = {
        node.output: sums.variance_bound(operands[node.inputs[0]])
        for node in filter(sums.takes_batch_statistics, graph.nodes)
    }
    floors = dict(case.floors)
    bounds: Bounds = {kind: {} for kind in case.expected}
    exponents: Observation = {kind: {} for kind in case.expected}
    for kind, group in case.expected.items():
        for name, expected in group.items():
            node = owners[name]
            root = math.sqrt(expected.size)
            per_element = ranges.range_floor(graph, node, operands[node.inputs[0]])
            floor = max(floors.get(name, 0), per_element * root)
            # Measure a softmax's gradient against at least the norm of its output. Where the
            # softmax saturates, the gradient's terms cancel to almost zero.
            if (node.op, kind) == ("Softmax", GRADIENT):
                floor = max(floor, norm(case.expected[OUTPUT][node.output]))
            floors[name] = floor
            before, after = plain[kind].pop(name), moved[kind].pop(name)
            noise = _WINOGRAD_ERROR if name in inexact else 0
            noise = max(noise, _finite(relative_error(after, before, floor)))
            for_sums = max(sums.least_bound(graph, node, name), for_variances.get(node.output, 0))
            bounds[kind][name] = bound_for(noise, max(least, for_sums))
            if expected.dtype.kind == "f" and precision == Precision.FP32:
                sensitivity = _gap(after, before) * (_NODE_ELEMENT_MULTIPLE / MIN_BOUND)
                exponents[kind][name] = element_exponents(
                    expected, sensitivity, node.op, floor / root, _SMALL_BY_CHANCE
                )
    return replace(case, bounds=bounds, floors=floors, exponents=exponents)


def with_program_bounds(
    builder: ProgramBuilder, case: Case, device: str, precision: Precision = Precision.FP32
) -> Case:
    """Set the bounds of a connected graph, from pairs of runs with opposite perturbations.

    Each pair of results, `up` and `down`, is split into two effects:

    - `(up - down) / 2` is the smooth, linear response to rounding.
    - `up + down - 2 * plain` cancels that response. What remains is the jump from decisions that
      flipped, such as which of two tied values is the maximum.

    The bounds are then widened for the errors that perturbation does not reveal.
    """
    graph, inputs = case.graph, case.inputs
    executable = builder.build(graph, case.source)
    plain = observe(executable, inputs)
    # `gaps` holds, for each output, the largest change seen so far in each of its elements.
    floors, gaps = _range_effects(builder, case, plain)
    smooth = {kind: dict.fromkeys(group, 0.0) for kind, group in plain.items()}
    jumps = {kind: dict.fromkeys(group, 0.0) for kind, group in plain.items()}
    size, least = size_and_least_bound(precision)
    exaggeration = 1 if is_narrow(precision) else _EXAGGERATION
    values = perturbable_values(graph, inputs)
    sizes = _perturbation_sizes(graph)
    random = np.random.default_rng([builder.target.seed, 3])
    for _ in range(_PROGRAM_PAIRS):
        changes = {
            name: random_changes(x, exaggeration * max(size, sizes.get(name, 0)), random)
            for name, x in values.items()
        }
        changed = Perturbed(values, changes)
        up = _observe_changed(executable, inputs, changed)
        down = _observe_changed(executable, inputs, changed.opposite())
        for kind, group in plain.items():
            for name, middle in group.items():
                floor = floors.get(name, 0)
                slope, jump = _slope_and_jump(up[kind][name], middle, down[kind][name], floor)
                smooth[kind][name] = max(smooth[kind][name], slope / exaggeration)
                jumps[kind][name] = max(jumps[kind][name], jump)
        for name, gap in gaps.items():
            for run in (up, down):
                np.fmax(gap, _gap(run[OUTPUT][name], plain[OUTPUT][name]) / exaggeration, out=gap)
        del up, down

    bounds = _bounds_from(graph, smooth, jumps, max(least, _widest_variance_bound(graph, inputs)))
    # Allow for the distance from float32 to float64. A long sum, such as a softmax over a
    # vocabulary, loses its small terms alike in every run, so perturbation misses that error.
    _widen(bounds, errors_between(plain, case.expected, floors), graph, _MAX_SYSTEMATIC_BOUND)
    # Allow for the error of long sums in the backward pass. Record that allowance separately, since
    # it grows when the case is used at a larger batch size.
    sum_bounds = {}
    if inexact := sums.with_sum_errors(graph):
        moved = observe(builder.build(inexact), inputs)
        errors = errors_between(moved, {GRADIENT: plain[GRADIENT]}, floors)
        _widen(bounds, errors, graph, math.inf)
        sum_bounds = {name: _NOISE_MULTIPLE * _finite(x) for name, x in errors[GRADIENT].items()}
    # Allow for Winograd convolutions, by perturbing their filters by the error that they may make.
    if filters := {x.inputs[1]: graph.weights[x.inputs[1]] for x in _winograd_nodes(graph, device)}:
        inexact_filters = perturbed(filters, _WINOGRAD_ERROR, random)
        moved = _observe_changed(executable, inputs, values | inexact_filters)
        errors = errors_between(moved, plain, floors)
        worst = {kind: dict.fromkeys(x, max(x.values(), default=0)) for kind, x in errors.items()}
        _widen(bounds, worst, graph, MAX_USEFUL_BOUND)
        gaps = {k: np.fmax(x, _gap(moved[OUTPUT][k], plain[OUTPUT][k])) for k, x in gaps.items()}
    exponents = {OUTPUT: _output_exponents(case, plain[OUTPUT], gaps, bounds[OUTPUT])}
    return replace(case, bounds=bounds, floors=floors, exponents=exponents, sum_bounds=sum_bounds)


def _widest_variance_bound(graph: Graph, inputs: Arrays) -> float:
    """The widest `sums.variance_bound` among the batch norms of a connected graph."""
    if not any(map(sums.takes_batch_statistics, graph.nodes)):
        return 0
    return max(
        sums.variance_bound(operands[0])
        for node, operands in zip(graph.nodes, operands_by_node(graph, inputs), strict=True)
        if sums.takes_batch_statistics(node)
    )


def _observe_changed(
    executable: Executable, inputs: Arrays, changed: Mapping[str, Array]
) -> Observation:
    """Run the reference once, with `changed` values for some of its inputs and weights."""
    if isinstance(executable.runner, NodeByNodeRunner):
        return {OUTPUT: executable.runner.outputs_with(changed)}
    graph = executable.graph
    changed = dict(changed)
    # `observe` loads only the weights that training changes, so load the other weights here.
    frozen = changed.keys() - inputs.keys() - set(graph.state if graph.training else ())
    handles = executable.runner.program.handles
    executable.runner.restart({name: changed[name] for name in frozen if name in handles}, 0)
    return observe(executable, inputs | changed, graph.weights | changed)


def _range_effects(
    builder: ProgramBuilder, case: Case, plain: Observation
) -> tuple[dict[str, float], Arrays]:
    """Measure the effect of operators, such as Sigmoid, whose error is absolute (see `ranges.py`).

    Returns the case's floors, raised to allow for that error, and the change in each output
    element.
    """
    floors = dict(case.floors)
    outputs = {name: x for name, x in plain[OUTPUT].items() if x.dtype.kind == "f"}
    if case.graph.unsupported_reason or not (inexact := ranges.with_range_errors(case.graph)):
        return floors, {name: np.zeros(x.shape, np.float32) for name, x in outputs.items()}
    moved = observe(builder.build(inexact), case.inputs)
    for kind, group in plain.items():
        for name, before in group.items():
            if before.dtype.kind == "f":
                effect = _gap(moved[kind][name], before)
                # Raise the floor only for a large effect. A smaller one is within the rounding of
                # the values themselves, which the noise already covers.
                if relative_error(moved[kind][name], before) > MIN_BOUND / _NOISE_MULTIPLE:
                    floor = norm(effect) * ranges.RANGE_FLOOR / ranges.RANGE_ERROR
                    floors[name] = max(floors.get(name, 0), floor)
    return floors, {name: _gap(moved[OUTPUT][name], x) for name, x in outputs.items()}


def _perturbation_sizes(graph: Graph) -> dict[str, float]:
    """Size the perturbation of each normalisation's scale and shift to simulate its sums' error."""
    return {
        name: ROUNDOFF * sums.roundings(sums.reduced_length(graph, node), same_sign=True) / 2
        for node in graph.nodes
        if node.op.endswith("Normalization")
        for name in node.inputs[1:3]
    }


def _slope_and_jump(up: Array, middle: Array, down: Array, floor: float) -> tuple[float, float]:
    """Split the response to a pair of opposite perturbations into its smooth part and its jump."""
    if middle.dtype.kind != "f":
        return 0, relative_error(up, middle) + relative_error(down, middle)
    with np.errstate(all="ignore"):
        rise, mean = middle + (up - down) / 2, up / 2 + down / 2
        rise = np.where(np.isfinite(middle), rise, middle)
    slope, bend = (_finite(relative_error(x, middle, floor)) for x in (rise, mean))
    return slope, 2 * bend


def _bounds_from(graph: Graph, smooth: Bounds, jumps: Bounds, least: float) -> Bounds:
    """Turn the measured smooth responses and jumps into bounds.

    Each tensor's noise is raised to the upper quartile of its kind, since a few runs may
    underestimate the noise of a small tensor.
    """
    bounds: Bounds = {}
    for_sums = sums.min_program_bounds(graph)
    for kind, group in smooth.items():
        usual = float(np.quantile([*group.values()], 0.75)) if group else 0
        bounds[kind] = {}
        for name, noise in group.items():
            for_rounding = max(bound_for(max(noise, usual), least), for_sums[kind])
            if not graph.types[name].is_float:
                for_rounding = MIN_BOUND
            bounds[kind][name] = max(for_rounding, _JUMP_MULTIPLE * jumps[kind][name])
    _equalise_layer_bounds(graph, bounds.get(GRADIENT, {}))
    return bounds


def _equalise_layer_bounds(graph: Graph, bounds: dict[str, float]) -> None:
    """Give the gradients of all of a node's weights the widest bound among them, in place.

    A small gradient may show no flipped decision in a few runs. The largest shows the most flips.
    """
    for node in graph.nodes:
        if names := [name for name in node.inputs if name in bounds]:
            widest = max(bounds[name] for name in names)
            bounds |= dict.fromkeys(names, widest)


def _widen(bounds: Bounds, errors: Bounds, graph: Graph, limit: float) -> None:
    """Raise the bounds in place to allow for these errors, but not beyond `limit`."""
    for kind, group in errors.items():
        for name, error in group.items():
            if graph.types[name].is_float:
                bounds[kind][name] = max(bounds[kind][name], min(bound_for(_finite(error)), limit))


def _output_exponents(case: Case, plain: Arrays, gaps: Arrays, bounds: dict[str, float]) -> Arrays:
    """Compute the scale of each output element, from the largest change that was seen in it."""
    producers = producers_of(case.graph)
    exponents = {}
    for name, gap in gaps.items():
        expected = case.expected[OUTPUT][name]
        noise = np.fmax(gap, _gap(plain[name], expected))
        sensitivity = noise * (_PROGRAM_ELEMENT_MULTIPLE / bounds[name])
        op = producers[name].op if name in producers else ""
        exponents[name] = element_exponents(expected, sensitivity, op)
    return exponents


def _gap(first: Array, second: Array) -> Array:
    """The absolute differences in float32, with zeros where they are not finite."""
    with np.errstate(all="ignore"):
        gap = np.asarray(np.abs(first - second), np.float32)
    return gap if math.isfinite(gap.max(initial=0)) else np.where(np.isfinite(gap), gap, 0)


def _finite(noise: float) -> float:
    """Return the noise, or zero if the run overflowed, since that says nothing about rounding."""
    return noise if math.isfinite(noise) else 0


def _winograd_nodes(graph: Graph, device: str) -> list[Node]:
    """The convolutions that cuDNN may give to a Winograd algorithm, which loses four digits."""
    window = {"kernel": (5, 5), "strides": (1, 1), "dilations": (1, 1)}
    convolutions = graph.nodes_of("Conv") if device == "cuda" else []
    # Leave out depthwise convolutions, for which Winograd's transforms cost more than they save.
    dense = [node for node in convolutions if not _is_depthwise(node, graph)]
    return [node for node in dense if window.items() <= node.attributes.items()]


def _is_depthwise(node: Node, graph: Graph) -> bool:
    return bool(1 < node.attributes["groups"] == graph.types[node.inputs[0]].shape[1])


def float64_bounds(float32_bounds: Bounds) -> Bounds:
    """Scale float32's bounds down for float64.

    An ill-conditioned network still gets wider bounds. The minimum bound is far below one float32
    rounding, so a backend that computes in float32 fails.
    """
    return {
        kind: {name: bound * _FLOAT64_SHARE for name, bound in group.items()}
        for kind, group in float32_bounds.items()
    }


def size_and_least_bound(precision: Precision) -> tuple[float, float]:
    """The relative size of the perturbations, and the tightest bound, in that precision."""
    # Allow only a few roundings: operands are rounded once, and sums are kept in float32.
    if is_narrow(precision):
        return _NARROW_SIZE * roundoff(precision), _NARROW_ROUNDINGS * roundoff(precision)
    return perturbation.USUAL_SIZE, MIN_BOUND
