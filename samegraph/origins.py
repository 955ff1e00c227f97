"""Where a model comes from: what `--model` may name."""

import os
import re
from dataclasses import dataclass

from samegraph.cache import expanded
from samegraph.errors import UsageError
from samegraph.names import choose
from samegraph.plugins import load_plugin

_PACKAGES = {
    "zoo": ("torchvision",),
    "torchvision": ("torchvision",),
    "timm": ("timm",),
    "hf": ("transformers",),
    "object": ("cloudpickle",),
}
_PREFIXES = ("torchvision", "timm", "hf")


@dataclass(frozen=True)
class Origin:
    kind: str
    """zoo, onnx, hub (an ONNX file there), python, torchvision, timm, hf or object."""
    name: str
    """As results show it."""
    location: str
    member: str = ""
    """The factory in a Python file, or the file in a repository."""

    @property
    def is_module(self) -> bool:
        return self.kind not in ("onnx", "hub")

    def packages(self) -> dict[str, tuple[str, ...]]:
        """What a Python needs for this model, beside its framework."""
        if self.is_module:
            return dict.fromkeys(("pytorch", "reference"), _PACKAGES.get(self.kind, ()))
        return {"reference": ("onnxruntime", *("huggingface_hub",) * (self.kind == "hub"))}


def parse_origins(typed: tuple[str, ...]) -> list[Origin]:
    """Commas part the models, but for those in the name of a file that exists."""
    networks = load_plugin("zoo.catalogue").NETWORKS
    origins: list[Origin] = []
    groups = {"all": list(networks)}
    for name, network in networks.items():
        groups.setdefault(network.family, []).append(name)
    for item in typed:
        is_file = any(x and os.path.lexists(expanded(x)) for x in (item, item.rpartition(":")[0]))
        for word in filter(str.strip, [item] if is_file else item.split(",")):
            origins += map(parse_origin, groups.get(word.strip().lower(), [word]))
    if not origins:
        raise UsageError("--model is missing; `list models` shows some")
    return list(dict.fromkeys(origins))


def parse_origin(typed: str) -> Origin:
    typed = typed.strip()
    prefix, colon, rest = typed.partition(":")
    if colon and prefix.lower() in _PREFIXES:
        return _from_library(prefix.lower(), rest)
    file, _, factory = typed.rpartition(":")
    if file.lower().endswith(".py") or typed.lower().endswith(".py"):
        if not (file and factory.isidentifier()):
            raise UsageError(f"name the function or class that builds it: {file or typed}:factory")
        return Origin("python", typed, _existing(file), factory)
    networks = load_plugin("zoo.catalogue").NETWORKS
    is_path = re.search(r"/|\.\w+$", typed) or os.path.lexists(expanded(typed))
    if typed.lower() not in networks and typed and is_path:
        if colon and prefix.isalpha() and not os.path.lexists(expanded(typed)):
            choose("kind of model", prefix, _PREFIXES)
        return Origin("onnx", typed, _existing(typed))
    if colon:
        choose("kind of model", prefix, _PREFIXES)
    name = choose("model", typed, networks)
    return Origin("zoo", name, name)


def _from_library(library: str, name: str) -> Origin:
    if library != "hf":
        if not re.fullmatch(r"[\w.-]+", name):
            raise UsageError(f"{library}: takes the name of a model, such as {library}:resnet18")
        return Origin(library, f"{library}:{name.lower()}", name.lower())
    parts = name.split("/")
    is_file = len(parts) > 2 and name.lower().endswith(".onnx")
    if not (is_file or len(parts) <= 2) or {"", ".", ".."} & set(parts):
        raise UsageError(f"hf: takes OWNER/REPO or OWNER/REPO/FILE.onnx, not {name!r}")
    return Origin(
        "hub" if is_file else "hf", f"hf:{name}", "/".join(parts[:2]), "/".join(parts[2:])
    )


def _existing(typed: str) -> str:
    path = expanded(typed).absolute()
    if not os.path.exists(path):  # noqa: PTH110 (it does not raise for an overlong name)
        raise UsageError(f"there is no file {typed}")
    return str(path)
