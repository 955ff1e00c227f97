"""Does to a source module what its user would before deploying it.

A module's code may use its layers in ways that the graph does not show. So, outside the zoo, each
change is tried out, and undone if it alters the results.
"""

from collections import Counter

import torch
from torch import nn

from samegraph.backends.contracts import Program
from samegraph.config.precisions import HALF_TYPES
from samegraph.config.settings import Target
from samegraph.enums import Precision
from samegraph.graph.model import Arrays
from samegraph.graph.passes.folding import foldable_pairs
from samegraph.graph.passes.precision import product_weights

from .folded import fold
from .placement import store_in_half
from .trials import trial_outputs

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_FOLDING_ERROR, _FOLDING_ERROR_IN_TF32 = 1e-3, 2e-2


def deploy(program: Program, folded: Arrays, target: Target, is_trusted: bool) -> None:
    """Fold batch norms and round weights. `folded` has the weights of the folded graph."""
    _fold_norms(program, folded, target, is_trusted)
    if target.precision in HALF_TYPES:
        _round_weights(program, target, is_trusted)


def _fold_norms(program: Program, folded: Arrays, target: Target, is_trusted: bool) -> None:
    network = program.native.network
    layers = dict(network.named_modules(remove_duplicate=False))

    def owner(name: str, role: str) -> nn.Module | None:
        path, _, attribute = name.rpartition(".")
        return layers.get(path) if attribute == role else None

    foldable = []
    for conv_node, norm_node in foldable_pairs(program.graph):
        filters, shift = conv_node.inputs[1], norm_node.inputs[2]
        conv, norm = owner(filters, "weight"), owner(shift, "bias")
        if isinstance(conv, _CONVOLUTIONS) and isinstance(norm, nn.modules.batchnorm._BatchNorm):
            foldable.append((conv, norm, folded[filters], folded[shift]))
    before = trial_outputs(program, target) if foldable and not is_trusted else []
    if before is None:
        return
    for arguments in foldable:
        fold(*arguments)
    if before and not _agree(trial_outputs(program, target), before, target):
        program.native.restore()


def _agree(after: list[torch.Tensor] | None, before: list[torch.Tensor], target: Target) -> bool:
    allowed = _FOLDING_ERROR_IN_TF32 if target.precision == Precision.TF32 else _FOLDING_ERROR
    return after is not None and all(
        new.shape == old.shape and (new - old).norm() <= allowed * old.norm()
        for new, old in zip(after, before, strict=True)
        if old.is_floating_point()
    )


def _round_weights(program: Program, target: Target, is_trusted: bool) -> None:
    network = program.native.network
    chosen = product_weights(program.graph)
    # A table that is tied to the last layer is also looked up, and that stays in float32.
    holders = Counter(id(x) for _, x in network.named_parameters(remove_duplicate=False))
    weights = [x for name, x in program.handles.items() if name in chosen and holders[id(x)] == 1]
    weights += [layer.bias for layer in network.modules() if hasattr(layer, "has_folded_bias")]
    exact = [] if is_trusted else [weight.data for weight in weights]
    store_in_half(weights, target)
    if exact and trial_outputs(program, target, in_half=True) is None:  # it may turn autocast off
        for weight, values in zip(weights, exact, strict=True):
            weight.data = values
    for layer in network.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
