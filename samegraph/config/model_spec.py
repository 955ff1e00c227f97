"""Where a model comes from: what `--model` may name."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from samegraph.config.flag_values import given_size
from samegraph.config.options import ModelOptions
from samegraph.config.other_formats import check_is_not_tensorflow
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.names import choose
from samegraph.plugins import load_plugin

OLDEST_TRANSFORMERS = "5.3"
"""The oldest release of transformers allowed. Earlier ones can be made to run a repo's code."""
# The extra packages that each kind of model needs.
_PACKAGES = {
    "zoo": ("torchvision",),
    "torchvision": ("torchvision",),
    "timm": ("timm",),
    "hf": (f"transformers>={OLDEST_TRANSFORMERS}",),
    "object": ("cloudpickle",),
}
_PREFIXES = ("torchvision", "timm", "hf")


@dataclass(frozen=True)
class Checkout:
    """A copy of a git repository's files at one revision."""

    repository: str
    """The root of the user's work tree."""
    folder: str
    """The root of the copy."""


@dataclass(frozen=True)
class ModelSpec:
    """A model that `--model` names: where it comes from, and how it is adjusted."""

    kind: str
    """One of zoo, onnx, hub, python, torchvision, timm, hf or object.

    `hub` is an ONNX file on the Hugging Face Hub, and `hf` a transformers model there. `python` is
    a factory in a Python file, and `object` a module that was passed to the Python API.
    """
    name: str
    """The name in results."""
    location: str
    """A file's path, a repository on the Hub, or the model's name in the zoo or its library."""
    member: str = ""
    """The factory in a Python file, or the file in a repository."""
    classes: int | None = None
    size: tuple[int, ...] = ()
    """One sample's size, from `--input-size`. This and `classes` are unset for the default."""
    pretrained: bool = False
    revision: str | None = None
    """The revision on the Hub: as the user named it, and once the model is loaded, its commit."""
    checkout: Checkout | None = None
    """Where the files of a model at a git revision are. `revision` is then that commit."""

    @property
    def network(self) -> Any:
        """The zoo's entry, with this input and these classes."""
        usual = load_plugin("zoo.catalogue").NETWORKS[self.name]
        shape = resized(usual.input_shape, self.size)
        classes = self.classes or usual.classes
        # The binary loss takes one logit, so more classes need the default loss.
        loss = None if usual.loss == "binary" and classes > 1 else usual.loss
        return replace(usual, input_shape=shape, classes=classes, loss=loss)

    @property
    def loss(self) -> str | None:
        """The loss that the zoo declares for it, or None for the default."""
        return self.network.loss if self.kind == "zoo" else None

    @property
    def changes(self) -> list[object]:
        """Its adjustments, for a cache key. Empty if it is the default model of its name."""
        changes: list[object] = [self.classes, self.size, self.pretrained]
        return changes if any(changes) else []

    @property
    def is_module(self) -> bool:
        """Whether it is a PyTorch module, rather than an ONNX file."""
        return self.kind not in ("onnx", "hub")

    @property
    def is_code(self) -> bool:
        """Whether it is the user's own Python code, which may depend on anything."""
        return self.kind in ("python", "object")

    @property
    def is_adjustable(self) -> bool:
        """Whether `--num-classes`, `--input-size` and `--pretrained` apply to it."""
        return self.kind in ("zoo", "torchvision", "timm")

    @property
    def has_trained_weights(self) -> bool:
        """Whether a library supplies trained weights, and so also knows their preprocessing."""
        # A timm name such as `resnet50.a1_in1k` has a tag that selects trained weights.
        is_tagged = self.kind == "timm" and "." in self.location
        return self.kind == "hf" or self.pretrained or is_tagged

    @property
    def is_on_the_hub(self) -> bool:
        """Whether its files come from the Hugging Face Hub."""
        return self.kind in ("hf", "hub") or (self.kind == "timm" and self.has_trained_weights)

    def packages(self) -> dict[str, tuple[str, ...]]:
        """The extra packages that this model needs, by the name of the environment."""
        if self.kind == "hub":
            return {"reference": ("onnxruntime", "huggingface_hub")}
        if self.kind == "onnx":
            return {"reference": ("onnxruntime",)}
        needed: tuple[str, ...] = _PACKAGES.get(self.kind, ())
        if self.kind == "zoo" and self.name and (self.network.source == "timm" or self.pretrained):
            needed += ("timm",)
        return dict.fromkeys(("pytorch", "reference", "loader"), needed)


def resized(usual: tuple[int, ...], size: tuple[int, ...]) -> tuple[int, ...]:
    """Apply `--input-size` to a sample's shape.

    A full shape replaces it. Fewer numbers set an image's sides, or a sequence's length.
    """
    if len(size) > len(usual):
        own, given = ("x".join(map(str, shape)) for shape in (usual, size))
        raise UsageError(f"--input-size {given} has more axes than a sample, which is {own}")
    if len(usual) == 3 and 0 < len(size) < 3:
        return usual[0], size[0], size[-1]
    return (*size, *usual[len(size) :])


def adjusted(
    spec: ModelSpec, classes: int | None, size: tuple[int, ...], pretrained: bool
) -> ModelSpec:
    """Set the classes, input size and pretrained weights, or say why the model cannot take them."""
    given = {"--num-classes": classes, "--input-size": size, "--pretrained": pretrained}
    if not spec.is_adjustable:
        if flag := next(filter(given.get, given), None):
            raise UsageError(f"{flag} is for the zoo, torchvision and timm, not for {spec.name}")
        return spec
    if spec.kind == "zoo":
        usual = replace(spec, classes=None, size=()).network
        if classes and not usual.classes:
            raise UsageError(f"--num-classes: {spec.name} does not classify")
        if classes == 1 and usual.classes != 1:
            raise UsageError(f"--num-classes: {spec.name} needs two classes or more")
        if pretrained and not usual.trained:
            raise UsageError(f"--pretrained: no library has weights for {spec.name}")
        shape = resized(usual.input_shape, size)
        # Store a default as unset, so that it gives the same spec and cache key as no option.
        size = () if shape == usual.input_shape else shape
        classes = None if classes == usual.classes else classes
    return replace(spec, classes=classes, size=size, pretrained=pretrained)


def parse_models(typed: tuple[str, ...]) -> list[ModelSpec]:
    """Parse `--model`, and expand `all` and the families.

    Commas separate the models, except in the name of a file that exists.
    """
    networks = load_plugin("zoo.catalogue").NETWORKS
    specs: list[ModelSpec] = []
    groups = {"all": list(networks)}
    for name, network in networks.items():
        groups.setdefault(network.family, []).append(name)
    for item in typed:
        is_file = any(x and os.path.lexists(expanded(x)) for x in (item, item.rpartition(":")[0]))
        for word in filter(str.strip, [item] if is_file else item.split(",")):
            specs += map(parse_model, groups.get(word.strip().lower(), [word]))
    if not specs:
        raise UsageError("--model is missing; `list models` shows some")
    return list(dict.fromkeys(specs))


def parse_model(typed: str) -> ModelSpec:
    """Parse the name or path of one model."""
    typed = typed.strip()
    prefix, colon, rest = typed.partition(":")
    if colon and prefix.lower() in _PREFIXES:
        return _from_library(prefix.lower(), rest)
    file, _, factory = typed.rpartition(":")
    if file.lower().endswith(".py") or typed.lower().endswith(".py"):
        if not (file and factory.isidentifier()):
            raise UsageError(f"name the function or class that builds it: {file or typed}:factory")
        return ModelSpec("python", typed, _existing(file), factory)
    catalogue = load_plugin("zoo.catalogue")
    networks = catalogue.NETWORKS
    typed = catalogue.ALIASES.get(typed.lower(), typed)
    is_path = re.search(r"/|\.\w+$", typed) or os.path.lexists(expanded(typed))
    if typed.lower() not in networks and typed and is_path:
        # Report a misspelt prefix, as in `tim:...`, rather than a missing file. `choose` raises.
        if colon and prefix.isalpha() and not os.path.lexists(expanded(typed)):
            choose("kind of model", prefix, _PREFIXES)
        check_is_not_tensorflow(Path(_existing(typed)), typed)
        return ModelSpec("onnx", typed, _existing(typed))
    # A known prefix was handled above, so this raises, with a suggestion.
    if colon:
        choose("kind of model", prefix, _PREFIXES)
    name = choose("model", typed, networks)
    return ModelSpec("zoo", name, name)


def _from_library(library: str, name: str) -> ModelSpec:
    if library != "hf":
        if not re.fullmatch(r"[\w.-]+", name):
            raise UsageError(f"{library}: takes the name of a model, such as {library}:resnet18")
        return ModelSpec(library, f"{library}:{name.lower()}", name.lower())
    parts = name.split("/")
    repository, at, revision = "/".join(parts[:2]).partition("@")
    is_file = len(parts) > 2 and name.lower().endswith(".onnx")
    if not (is_file or len(parts) <= 2) or {"", ".", ".."} & set(parts) or (at and not revision):
        forms = "OWNER/REPO or OWNER/REPO/FILE.onnx, with any @REVISION after REPO"
        raise UsageError(f"hf: takes {forms}, not {name!r}")
    kind = "hub" if is_file else "hf"
    file = "/".join(parts[2:])
    return ModelSpec(kind, f"hf:{name}", repository, file, revision=unquote(revision) or None)


def _existing(typed: str) -> str:
    path = expanded(typed).absolute()
    if not os.path.exists(path):  # noqa: PTH110 (it does not raise for an overlong name)
        raise UsageError(f"there is no file {typed}")
    return str(path)


def adjusted_by_options(spec: ModelSpec, options: ModelOptions) -> ModelSpec:
    """Apply the options. The model keeps its classes and size where no option sets them."""
    size = given_size(options.input_size) or spec.size
    return adjusted(spec, options.num_classes or spec.classes, size, options.pretrained)
