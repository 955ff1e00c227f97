"""Builds the PyTorch module of a model, wherever it comes from."""

import copy
import difflib
import json
import random
import sys
from collections.abc import Iterable
from importlib import import_module, util
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import nn

from samegraph.errors import BadModel
from samegraph.origins import Origin

from .binding import Loaded
from .catalogue import NETWORKS
from .modules import build, seeded

_TOKENS = 128
_handed_out: WeakSet[nn.Module] = WeakSet()


def load(origin: Origin, seed: int, needs_weights: bool = True) -> Loaded:
    """Weights that are not the model's own are drawn only if they are needed."""
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(seed)
    if origin.kind not in _UNTRAINED:
        return _WITH_WEIGHTS[origin.kind](origin)
    if origin.kind == "zoo" and not needs_weights:  # a constructor's initialisation takes seconds
        with torch.device("meta"):
            network, shape, is_trained = _from_zoo(origin.location)
        network.to_empty(device="cpu")
    else:
        network, shape, is_trained = _UNTRAINED[origin.kind](origin.location)
    if needs_weights and not is_trained:
        seeded(network, shape, seed)
    return Loaded(network, {"input": torch.zeros(2, *shape)}, is_positional=True)


def _from_zoo(name: str) -> tuple[nn.Module, tuple[int, ...], bool]:
    return build(name), NETWORKS[name].input_shape, False


def _check_known(library: str, name: str, known: Iterable[str]) -> None:
    if name not in (names := list(known)):
        close = difflib.get_close_matches(name, names, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise BadModel(f"{library} has no classifier {name!r}{hint}")


def _from_torchvision(name: str) -> tuple[nn.Module, tuple[int, ...], bool]:
    from torchvision import models

    _check_known("torchvision", name, models.list_models(models))
    side = 299 if name == "inception_v3" else 224
    return models.get_model(name), (3, side, side), False


def _from_timm(name: str) -> tuple[nn.Module, tuple[int, ...], bool]:
    """A name with a tag, such as resnet18.a1_in1k, is that of trained weights."""
    import timm
    from huggingface_hub import hf_hub_download

    is_trained = "." in name
    _check_known("timm", name, timm.list_pretrained() if is_trained else timm.list_models())
    settings: dict[str, Any] = {}
    if is_trained:  # left to itself, timm would fall back to a pickle
        file = hf_hub_download(f"timm/{name}", "model.safetensors")
        settings = {"pretrained": True, "pretrained_cfg_overlay": {"file": file}}
    network = timm.create_model(name, **settings)
    return network, tuple(network.pretrained_cfg.get("input_size", (3, 224, 224))), is_trained


def _from_transformers(origin: Origin) -> Loaded:
    import transformers

    if origin.location.startswith("timm/"):
        raise BadModel(f"it is one of timm's models: name it {origin.location.replace('/', ':')}")
    safely = {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(origin.location, **safely)
    config.use_cache = False
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    network = kind.from_pretrained(origin.location, config=config, use_safetensors=True, **safely)
    return Loaded(network.float(), _usual_inputs(network.main_input_name, config))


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
    """As Python would from the project's root, so that its own modules resolve, `data` too."""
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


def _from_python(origin: Origin) -> Loaded:
    factory = getattr(_imported(Path(origin.location)), origin.member, None)
    if factory is None:
        raise BadModel(f"the file defines no {origin.member}")
    made = factory if isinstance(factory, nn.Module) else factory()
    network, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(network, nn.Module):
        wanted = "an nn.Module, or a module and its example inputs"
        raise BadModel(f"{origin.member} must give {wanted}, not {type(made).__name__}")
    # Two programs must not share a module: the gate's switches its dropout off.
    network = copy.deepcopy(network) if network in _handed_out else network
    _handed_out.add(network)
    return Loaded(network, example)


def _from_caller(origin: Origin) -> Loaded:
    """What the Python API wrote for this run, in a folder that only its user can enter."""
    import cloudpickle

    with Path(origin.location).open("rb") as file:
        sys.path += [folder for folder in json.loads(file.readline()) if folder not in sys.path]
        return Loaded(*cloudpickle.load(file))


_UNTRAINED = {"zoo": _from_zoo, "torchvision": _from_torchvision, "timm": _from_timm}
_WITH_WEIGHTS = {"hf": _from_transformers, "python": _from_python, "object": _from_caller}
