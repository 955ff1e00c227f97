"""Builds the PyTorch module of a model, wherever it comes from."""

import copy
import json
import random
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from importlib import import_module, util
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from samegraph.config.model_spec import Checkout, ModelSpec, resized
from samegraph.errors import BadModel, summary
from samegraph.graph.shapes import Shape, format_shape

from .binding import Loaded
from .classifiers import image_processor, input_sides
from .hub import safe_transformers, timm_file
from .modules import build, examples, seeded
from .networks.libraries import (
    check_timm_name,
    check_torchvision_name,
    dense_prediction_names,
    from_torchvision,
)
from .trained import load_trained

_TOKENS = 128
_handed_out: WeakSet[nn.Module] = WeakSet()


def load(spec: ModelSpec, seed: int, needs_weights: bool = True) -> Loaded:
    """Build a model's module. Seeded weights are drawn only if `needs_weights` is set."""
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    if spec.kind == "zoo":
        return _from_zoo(spec, seed, needs_weights)
    if spec.kind not in _UNTRAINED:
        return _WITH_WEIGHTS[spec.kind](spec)
    network, shape, is_trained = _UNTRAINED[spec.kind](spec)
    example = torch.zeros(2, *shape)
    if needs_weights and not is_trained:
        seeded(network, [example], seed)
        if spec.pretrained:
            load_trained(network, spec.name)
    return Loaded(network, {"input": example}, is_positional=True)


def _from_zoo(spec: ModelSpec, seed: int, needs_weights: bool) -> Loaded:
    inputs = examples(spec)
    try:
        with torch.device("meta"):  # a constructor's initialisation takes seconds
            network = build(spec)
            if spec.size:
                network.eval()(*examples(spec).values())
    except (RuntimeError, ValueError) as error:
        cause = str(error) if isinstance(error, BadModel) else summary(error)
        shape = format_shape(spec.network.input_shape)
        raise BadModel(f"{spec.name} cannot take inputs of {shape}: {cause}") from error
    network.to_empty(device="cpu")
    if needs_weights:
        for buffer in network.buffers():
            buffer.zero_()
        seeded(network, list(inputs.values()), seed, draws_all=True)
        if spec.pretrained:
            load_trained(network, spec.network.trained)
    return Loaded(network, inputs, is_positional=True)


def _from_torchvision(spec: ModelSpec) -> tuple[nn.Module, Shape, bool]:
    from torchvision import models

    if spec.location in dense_prediction_names():
        if spec.pretrained:
            raise BadModel("--pretrained is for classifiers; load its weights in a file.py:factory")
        # Without `weights_backbone`, torchvision would download a trained backbone.
        network = models.get_model(spec.location, num_classes=spec.classes, weights_backbone=None)
        sides = getattr(getattr(network, "transform", None), "fixed_size", None) or (224, 224)
        return network, resized((3, *sides), spec.size), False
    check_torchvision_name(spec.location)
    side = 299 if spec.location == "inception_v3" else 224
    if spec.pretrained:
        side = models.get_model_weights(spec.location).DEFAULT.transforms().crop_size[0]
    shape = resized((3, side, side), spec.size)
    return from_torchvision(shape, spec.classes or 1000, spec.location), shape, False


def _from_timm(spec: ModelSpec) -> tuple[nn.Module, Shape, bool]:
    """Build a timm model. A name with a tag, such as resnet18.a1_in1k, loads trained weights."""
    import timm

    name = spec.location
    check_timm_name(name)
    settings: dict[str, Any] = {"num_classes": spec.classes} if spec.classes else {}
    if is_trained := "." in name or spec.pretrained:
        file = str(timm_file(name, spec.revision))
        settings |= {"pretrained": True, "pretrained_cfg_overlay": {"file": file}}
    if len(spec.size) == 3:
        settings["in_chans"] = spec.size[0]
    network = timm.create_model(name, **settings)
    shape = tuple(network.pretrained_cfg.get("input_size", (3, 224, 224)))
    return network, resized(shape, spec.size), is_trained


def _class_and_config(spec: ModelSpec) -> tuple[Any, Any]:
    """The class of a transformers model, and its configuration."""
    transformers = safe_transformers()
    if spec.location.startswith("timm/"):
        raise BadModel(f"it is one of timm's models: name it {spec.location.replace('/', ':')}")
    config = transformers.AutoConfig.from_pretrained(spec.location, **_hub_settings(spec))
    config.use_cache = False
    return getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel), config


def _hub_settings(spec: ModelSpec) -> dict[str, Any]:
    return {"trust_remote_code": False, "revision": spec.revision or "main"}


def parameter_count(spec: ModelSpec) -> int:
    """Count a transformers model's parameters, without fetching or allocating them."""
    kind, config = _class_and_config(spec)
    with torch.device("meta"):
        network = kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
    return sum(weight.numel() for weight in network.parameters())


def _from_transformers(spec: ModelSpec) -> Loaded:
    kind, config = _class_and_config(spec)
    source = _hub_settings(spec)
    network, report = kind.from_pretrained(
        spec.location, config=config, use_safetensors=True, output_loading_info=True, **source
    )
    inputs = _usual_inputs(network.main_input_name, config)
    is_classifier = "ForImageClassification" in kind.__name__
    if is_classifier and (processor := image_processor(spec)):
        pixels = inputs["pixel_values"]
        inputs["pixel_values"] = torch.zeros(*pixels.shape[:2], *input_sides(processor))
    return Loaded(network.float(), inputs, untrained=tuple(sorted(report["missing_keys"])))


def _usual_inputs(main: str, config: Any) -> dict[str, torch.Tensor]:
    length = min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS))
    tokens = torch.zeros(2, length, dtype=torch.int64)
    if main == "input_ids":
        inputs = {main: tokens, "attention_mask": tokens.clone()}
    elif main == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        inputs = {main: torch.zeros(2, getattr(config, "num_channels", 3), *sides)}
    elif main == "input_values":
        inputs = {main: torch.zeros(2, 16_000)}
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        inputs = {main: torch.zeros(2, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise BadModel(f"its input {main} is of no usual kind; wrap it in a file.py:factory")
    is_seq2seq = getattr(config, "is_encoder_decoder", False) and "detr" not in config.model_type
    return inputs | ({"decoder_input_ids": tokens.clone()} if is_seq2seq else {})


def _imported(file: Path) -> Any:
    """Import a file as from its project's root, so that its own modules resolve, even `data`."""
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    sys.path[:0] = dict.fromkeys([str(root), str(Path.cwd())])
    sys.argv = [str(file)]
    if len(parts) > 1:
        sys.path.append(str(file.parent))
        return import_module(".".join(parts))
    name = file.stem if file.stem not in sys.modules else f"samegraph_model_{file.stem}"
    spec = util.spec_from_file_location(name, file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def _inside(checkout: Checkout | None) -> Iterator[None]:
    """Make imports and relative paths find a git revision's files instead of the work tree's."""
    if checkout is None:
        yield
        return

    def in_the_copy(path: Path) -> Path:
        if not path.resolve().is_relative_to(checkout.repository):
            return path
        return checkout.folder / path.resolve().relative_to(checkout.repository)

    # An editable install or PYTHONPATH may have put the work tree's folders on the path. Those that
    # the revision lacks, such as a virtual environment, are kept.
    sys.path[:] = [str(x) if (x := in_the_copy(Path(own))).exists() else own for own in sys.path]
    folder = in_the_copy(Path.cwd())
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        yield


def _from_python(spec: ModelSpec) -> Loaded:
    with _inside(spec.checkout):
        factory = getattr(_imported(Path(spec.location)), spec.member, None)
        if factory is None:
            raise BadModel(f"the file defines no {spec.member}")
        made = factory if isinstance(factory, nn.Module) else factory()
    network, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(network, nn.Module):
        wanted = "an nn.Module, or a module and its example inputs"
        raise BadModel(f"{spec.member} must give {wanted}, not {type(made).__name__}")
    # Two programs must not share a module: the gate's switches its dropout off.
    network = copy.deepcopy(network) if network in _handed_out else network
    _handed_out.add(network)
    return Loaded(network, example)


def _from_caller(spec: ModelSpec) -> Loaded:
    """Unpickle the module that the Python API wrote, in a folder that only its user can enter."""
    import cloudpickle

    with Path(spec.location).open("rb") as file:
        sys.path += [folder for folder in json.loads(file.readline()) if folder not in sys.path]
        return Loaded(*cloudpickle.load(file))


_UNTRAINED = {"torchvision": _from_torchvision, "timm": _from_timm}
_WITH_WEIGHTS = {"hf": _from_transformers, "python": _from_python, "object": _from_caller}
