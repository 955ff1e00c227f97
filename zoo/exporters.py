"""PyTorch's ways to export a module to ONNX, in the order in which they are tried."""

import ast
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import nn
from torch.overrides import TorchFunctionMode

from samegraph.errors import ExportFailure, summary

from .binding import Loaded
from .tracing import RefusingValueReads, line_of_model
from .train_mode import ForExport

_OPSET = 20
_PREFIX = "network."


class _Flat(nn.Module):
    def __init__(self, loaded: Loaded, names: list[str], training: bool) -> None:
        super().__init__()
        bound = loaded.bound(names, ForExport if training else None)
        self.network, self.call = bound.network, bound.call
        self.training = False  # or the exporter warns; the network keeps its mode

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.call(*inputs))


class _ContiguousAttention(TorchFunctionMode):
    """Copies attention's result, so that its strides do not depend on the kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is nn.functional.scaled_dot_product_attention:
            return result.clone(memory_format=torch.contiguous_format)
        return result


@dataclass(frozen=True)
class Exporter:
    """Exports one module on these inputs, and gives its outputs these names."""

    loaded: Loaded
    inputs: dict[str, torch.Tensor]
    outputs: list[str]
    training: bool = False

    def with_fallbacks(self) -> ir.Model:
        """Export in the first way that works. Raises `ExportFailure` with the first way's error."""
        try:
            return self.by_torch_export()
        except torch.onnx.OnnxExporterError as error:  # its own text is only advice on reporting it
            cause = error.__cause__ or error
        # The exporter's passes can disagree on the strides of attention with a trained bias.
        if "Cannot view a tensor" in str(cause):
            with suppress(torch.onnx.OnnxExporterError), _ContiguousAttention():
                return self.by_torch_export()
        with _plain_transformers(self.loaded.network) as has_changed:
            if has_changed:
                with suppress(torch.onnx.OnnxExporterError):
                    return self.by_torch_export()
            with suppress(Exception):
                return self._by_tracing()
        where = f" at {line}" if (line := line_of_model(cause)) else ""
        raise ExportFailure(f"PyTorch cannot export it{where}: {summary(cause)}") from cause

    def by_torch_export(self, **settings: Any) -> ir.Model:
        """Export with PyTorch's current exporter."""
        with self._flat() as flat:
            model = torch.onnx.export(
                flat,
                tuple(self.inputs.values()),
                input_names=list(self.inputs),
                output_names=self.outputs,
                opset_version=_OPSET,
                dynamo=True,
                optimize=False,  # it would fold batch norm into the convolutions
                verbose=False,
                **settings,
            ).model
        return _with_own_weight_names(model)

    def _by_tracing(self) -> ir.Model:
        """Export with the older exporter, which traces the module with TorchScript."""
        with self._flat() as flat, tempfile.TemporaryDirectory() as folder:
            path, call = Path(folder, "traced.onnx"), flat.call

            def checked(*inputs: torch.Tensor) -> Any:
                with RefusingValueReads(inputs):
                    return call(*inputs)

            flat.call = checked
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    flat,
                    tuple(self.inputs.values()),
                    path,
                    input_names=list(self.inputs),
                    output_names=self.outputs,
                    opset_version=_OPSET,
                    dynamo=False,
                    training=torch.onnx.TrainingMode.PRESERVE,
                    # These keep batch norm unfolded, and equal weights apart.
                    do_constant_folding=False,
                    keep_initializers_as_inputs=True,
                )
            model = ir.external_data.load_to_model(ir.load(path, format="protobuf"))
        common.RemoveInitializersFromInputsPass()(model)
        if [value.name for value in model.graph.inputs] != list(self.inputs):
            raise ExportFailure("the trace does not read every input")
        return _with_own_weight_names(model)

    @contextmanager
    def _flat(self) -> Iterator[_Flat]:
        flat = _Flat(self.loaded, list(self.inputs), self.training)
        # Dropout is exported only while it trains. The file has it switched off again.
        dropouts = [layer for layer in flat.modules() if isinstance(layer, nn.Dropout)]
        in_place = {} if self.training else {layer: layer.inplace for layer in dropouts}
        for layer in in_place:
            layer.train().inplace = False  # which would be exported as bare random numbers
        try:
            yield flat
        finally:
            for layer, was_in_place in in_place.items():
                layer.eval().inplace = was_in_place


@contextmanager
def _plain_transformers(network: nn.Module) -> Iterator[bool]:
    """Give transformers' models eager attention and no cache. Yields whether that is a change."""
    configs = [layer.config for layer in network.modules() if hasattr(layer, "config")]
    has_changed = False
    with ExitStack() as restoring:
        for config in configs:
            for name, plain in (("_attn_implementation", "eager"), ("use_cache", False)):
                if (own := getattr(config, name, plain)) != plain:
                    restoring.callback(setattr, config, name, own)
                    setattr(config, name, plain)
                    has_changed = True
        yield has_changed


def _with_own_weight_names(model: ir.Model) -> ir.Model:
    for value in list(model.graph.initializers.values()):
        value.name = value.name.removeprefix(_PREFIX)
    return model


def name_after_modules(model: ir.Model) -> None:
    """Name each node after its module: `layer1.0.conv2/Conv` instead of `node_conv2d_2`."""
    seen: Counter[str] = Counter()
    for node in model.graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = f"{scopes[-2]}.".removeprefix(_PREFIX).rstrip(".") if len(scopes) > 2 else ""
        if (node.name or "").startswith("/"):  # the older exporter's /network/layer1/conv2/Conv
            module = node.name.removeprefix("/network").rpartition("/")[0]
        name = f"{module}/{node.op_type}".lstrip("/")
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        if not node.outputs[0].is_graph_output():
            node.outputs[0].name = f"{node.name}:0"
