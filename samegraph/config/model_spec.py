"""Where a model comes from: what `--model` may name."""

import os
import re
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from samegraph.config.flag_values import given_size
from samegraph.config.options import ModelOptions
from samegraph.errors import UsageError
from samegraph.files.cache import expanded
from samegraph.names import choose
from samegraph.plugins import load_plugin

OLDEST_TRANSFORMERS = "5.3"
"""Earlier releases can be made to run a repository's code."""
_PACKAGES = {
    "zoo": ("torchvision",),
    "torchvision": ("torchvision",),
    "timm": ("timm",),
    "hf": (f"transformers>={OLDEST_TRANSFORMERS}",),
    "object": ("cloudpickle",),
}
_PREFIXES = ("torchvision", "timm", "hf")


@dataclass(frozen=True)
class ModelSpec:
    kind: str
    """zoo, onnx, hub (an ONNX file there), python, torchvision, timm, hf or object."""
    name: str
    """As results show it."""
    location: str
    member: str = ""
    """The factory in a Python file, or the file in a repository."""
    classes: int | None = None
    size: tuple[int, ...] = ()
    """Of one sample, as `resized` takes it. This and `classes` are set only if unusual."""
    pretrained: bool = False
    revision: str | None = None
    """Of a repository on the Hub: as the user named it, and once it is loaded, its commit."""

    @property
    def network(self) -> Any:
        """The zoo's entry, with this input and these classes."""
        usual = load_plugin("zoo.catalogue").NETWORKS[self.name]
        shape, classes = resized(usual.input_shape, self.size), self.classes or usual.classes
        loss = None if usual.loss == "binary" and classes > 1 else usual.loss
        return replace(usual, input_shape=shape, classes=classes, loss=loss)

    @property
    def loss(self) -> str | None:
        return self.network.loss if self.kind == "zoo" else None

    @property
    def changes(self) -> list[object]:
        """What sets it apart from the usual model of its name."""
        changes: list[object] = [self.classes, self.size, self.pretrained]
        return changes if any(changes) else []

    @property
    def is_module(self) -> bool:
        return self.kind not in ("onnx", "hub")

    @property
    def is_adjustable(self) -> bool:
        return self.kind in ("zoo", "torchvision", "timm")

    @property
    def has_trained_weights(self) -> bool:
        """From a library, which also knows how they want their pixels."""
        return (
            self.kind == "hf" or self.pretrained or (self.kind == "timm" and "." in self.location)
        )

    @property
    def is_on_the_hub(self) -> bool:
        return self.kind in ("hf", "hub") or (self.kind == "timm" and self.has_trained_weights)

    def packages(self) -> dict[str, tuple[str, ...]]:
        """What a Python needs for this model, beside its framework."""
        if self.is_module:
            needed: tuple[str, ...] = _PACKAGES.get(self.kind, ())
            if self.kind == "zoo" and self.name:
                needed += ("timm",) * (self.network.source == "timm" or self.pretrained)
            return dict.fromkeys(("pytorch", "reference", "loader"), needed)
        return {"reference": ("onnxruntime", *("huggingface_hub",) * (self.kind == "hub"))}


def resized(usual: tuple[int, ...], size: tuple[int, ...]) -> tuple[int, ...]:
    """A whole shape replaces the usual one. Less is an image's sides, or a sequence's length."""
    if len(size) > len(usual):
        own, given = ("x".join(map(str, shape)) for shape in (usual, size))
        raise UsageError(f"--input-size {given} has more axes than a sample, which is {own}")
    if len(usual) == 3 and 0 < len(size) < 3:
        return usual[0], size[0], size[-1]
    return (*size, *usual[len(size) :])


def adjusted(
    spec: ModelSpec, classes: int | None, size: tuple[int, ...], pretrained: bool
) -> ModelSpec:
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
        size = () if shape == usual.input_shape else shape
        classes = None if classes == usual.classes else classes
    return replace(spec, classes=classes, size=size, pretrained=pretrained)


def parse_models(typed: tuple[str, ...]) -> list[ModelSpec]:
    """Commas part the models, but for those in the name of a file that exists."""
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
    typed = typed.strip()
    prefix, colon, rest = typed.partition(":")
    if colon and prefix.lower() in _PREFIXES:
        return _from_library(prefix.lower(), rest)
    file, _, factory = typed.rpartition(":")
    if file.lower().endswith(".py") or typed.lower().endswith(".py"):
        if not (file and factory.isidentifier()):
            raise UsageError(f"name the function or class that builds it: {file or typed}:factory")
        return ModelSpec("python", typed, _existing(file), factory)
    networks = load_plugin("zoo.catalogue").NETWORKS
    is_path = re.search(r"/|\.\w+$", typed) or os.path.lexists(expanded(typed))
    if typed.lower() not in networks and typed and is_path:
        if colon and prefix.isalpha() and not os.path.lexists(expanded(typed)):
            choose("kind of model", prefix, _PREFIXES)
        return ModelSpec("onnx", typed, _existing(typed))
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
        raise UsageError(
            f"hf: takes OWNER/REPO or OWNER/REPO/FILE.onnx, with any @REVISION after REPO,"
            f" not {name!r}"
        )
    kind, file = "hub" if is_file else "hf", "/".join(parts[2:])
    return ModelSpec(kind, f"hf:{name}", repository, file, revision=unquote(revision) or None)


def _existing(typed: str) -> str:
    path = expanded(typed).absolute()
    if not os.path.exists(path):  # noqa: PTH110 (it does not raise for an overlong name)
        raise UsageError(f"there is no file {typed}")
    return str(path)


def adjusted_by_options(
    spec: ModelSpec, options: ModelOptions, saved: tuple[int | None, tuple[int, ...]] = (None, ())
) -> ModelSpec:
    """Apply the options. Where they are silent, take a checkpoint's `saved` classes and size."""
    classes, size = saved
    size = given_size(options.input_size) or size
    return adjusted(spec, options.num_classes or classes, size, options.pretrained)
