"""Checks that the loader prepares an image as a repository's own image processor does."""

import numpy as np
from PIL import Image

from samegraph.config.model_spec import ModelSpec
from samegraph.errors import BadModel
from samegraph.plugins import load_plugin
from samegraph.training.classifier import Classifier

# The mean difference allowed, as a share of the pixels' range. A shift by one pixel gives 0.005.
_LARGEST_DIFFERENCE = 0.015


def check_preprocessing(spec: ModelSpec, classifier: Classifier) -> None:
    """Raise `BadModel` if the model's image processor gives other pixels than the loader.

    A processor may do more than resize, crop and standardise, such as swap the channels.
    """
    # Check only models from Hugging Face repositories whose resizing and cropping are known.
    if spec.kind not in ("hf", "hub") or classifier.crop is None:
        return
    library = load_plugin("zoo.classifiers")
    processor = library.image_processor(spec)
    # A smooth test image, with a different pattern in each channel.
    down, across = np.indices((300, 400))
    waves = [np.sin(down / 50), np.sin(across / 50), np.cos((down + across) / 70)]
    image = Image.fromarray((127 * (1 + np.stack(waves, axis=-1))).astype(np.uint8))
    theirs = library.processed(processor, image)
    ours = load_plugin("data.photos").cropped(image, theirs.shape[1:], classifier.crop)
    # Undo the processor's standardisation, to compare pixels from 0 to 1.
    pixels = theirs.transpose(1, 2, 0) * classifier.deviation + classifier.mean
    if np.abs(pixels - np.asarray(ours) / 255).mean() > _LARGEST_DIFFERENCE:
        raise BadModel(
            f"its {type(processor).__name__} does more than resize, crop and standardise;"
            " run it on the images yourself, and give them as floats in an npz"
        )
