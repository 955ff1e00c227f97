"""What a library says of its trained classifiers: their classes, and how they take images."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel
from samegraph.training.classifier import INTERPOLATIONS, Classifier, Crop

from .hub import safe_transformers
from .networks.libraries import check_timm_name, check_torchvision_name

# torchvision's models from TensorFlow. Its own `transform_input` amounts to this scaling.
_FROM_MINUS_ONE_TO_ONE = ("inception_v3", "googlenet")


def described(spec: ModelSpec) -> Classifier:
    """The classes and preprocessing of a model with trained weights, or of a file on the Hub."""
    if spec.kind in ("hf", "hub"):
        return _from_transformers(spec)
    weights = spec.network.trained if spec.kind == "zoo" else spec.name
    library, _, name = weights.partition(":")
    return _from_timm(name) if library == "timm" else _from_torchvision(name)


def _from_torchvision(name: str) -> Classifier:
    from torchvision import models

    check_torchvision_name(name)
    weights = models.get_model_weights(name).DEFAULT
    steps = weights.transforms()
    names = list(weights.meta["categories"])
    is_half = name in _FROM_MINUS_ONE_TO_ONE
    return Classifier(
        classes=len(names),
        class_names=names,
        class_ids=_imagenet_ids(names),
        mean=[0.5] * 3 if is_half else list(steps.mean),
        deviation=[0.5] * 3 if is_half else list(steps.std),
        crop=Crop(steps.crop_size[0] / steps.resize_size[0], steps.interpolation.value),
    )


def _from_timm(name: str) -> Classifier:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    check_timm_name(name)
    if (usual := timm.get_pretrained_cfg(name)) is None:
        raise BadModel(f"timm has no trained weights for {name}")
    if usual.crop_mode not in ("center", "squash"):
        raise BadModel(f"samegraph cannot prepare images in timm's crop mode {usual.crop_mode}")
    classifier = Classifier(
        classes=usual.num_classes,
        mean=list(usual.mean),
        deviation=list(usual.std),
        crop=Crop(usual.crop_pct, usual.interpolation, keeps_aspect=usual.crop_mode == "center"),
    )
    if subset := infer_imagenet_subset(usual.to_dict()):
        info = ImageNetInfo(subset)
        classifier.class_ids = list(info.label_names())
        classifier.class_names = [info.index_to_description(n) for n in range(info.num_classes())]
    return classifier


def _imagenet_ids(names: list[str]) -> list[str]:
    """The WordNet ids of these classes, if they are ImageNet's and timm is there to list them."""
    if len(names) != 1000 or not names[0].startswith("tench") or not find_spec("timm"):
        return []
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_names())


def _from_transformers(spec: ModelSpec) -> Classifier:
    classifier = Classifier()
    config = _settings(spec, "config.json")
    is_classifier = any("Classification" in name for name in config.get("architectures") or ())
    if is_classifier and (labels := config.get("id2label")):
        names = [str(labels[number]) for number in sorted(labels, key=int)]
        classifier.classes = len(names)
        classifier.class_names = [] if names[0] == "LABEL_0" else names
        classifier.class_ids = _imagenet_ids(names)
    if processor := image_processor(spec):
        # It divides pixels by 255 unless it says otherwise.
        scale = 255 * processor.rescale_factor if processor.do_rescale else 255
        mean, deviation = [0.0] * 3, [1.0] * 3
        if getattr(processor, "do_normalize", False):
            mean, deviation = _by_channel(processor.image_mean), _by_channel(processor.image_std)
        classifier.mean = [value / scale for value in mean]
        classifier.deviation = [value / scale for value in deviation]
        classifier.crop = _crop_of(processor)
    return classifier


def _by_channel(values: Any) -> list[float]:
    return [float(values)] * 3 if isinstance(values, int | float) else list(values)


def _crop_of(processor: Any) -> Crop:
    interpolation = INTERPOLATIONS[int(processor.resample)]
    shortest, height = processor.size.get("shortest_edge"), processor.size.get("height")
    share = input_sides(processor)[0] / (shortest or height)
    if crop_pct := getattr(processor, "crop_pct", None):
        if "ConvNext" in type(processor).__name__ and shortest >= 384:  # it then only resizes
            return Crop(1.0, interpolation, keeps_aspect=False)
        share = crop_pct
    return Crop(share, interpolation, keeps_aspect=shortest is not None)


def _settings(spec: ModelSpec, name: str) -> dict[str, Any]:
    """One of the repository's JSON files, which is empty if there is none."""
    path = safe_transformers().utils.cached_file(
        spec.location,
        name,
        revision=spec.revision,
        _raise_exceptions_for_missing_entries=False,
    )
    return dict(json.loads(Path(path).read_bytes())) if path else {}


def image_processor(spec: ModelSpec) -> Any:
    """The repository's image processor, or None if no preprocessor_config.json describes one."""
    about_images = {"image_processor_type", "image_mean", "size"}
    if about_images.isdisjoint(_settings(spec, "preprocessor_config.json")):
        return None
    source = {"trust_remote_code": False, "revision": spec.revision or "main"}
    return safe_transformers().AutoImageProcessor.from_pretrained(spec.location, **source)


def processed(processor: Any, image: Any) -> Any:
    """What the processor makes of one image, as an array with the channels first."""
    return processor(images=image, return_tensors="pt")["pixel_values"][0].numpy()


def input_sides(processor: Any) -> tuple[int, ...]:
    from PIL import Image

    return tuple(processed(processor, Image.new("RGB", (256, 256))).shape[1:])
