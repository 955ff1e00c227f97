"""Decodes an image file, and resizes and crops it to the network's input."""

import io
import math

import numpy as np
from PIL import Image

from samegraph.graph.model import Array
from samegraph.graph.shapes import Shape
from samegraph.training.classifier import INTERPOLATIONS, Crop

# Detected from the contents. Pillow knows more formats, but runs other programs for some.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MIN_AREA, _MAX_STRETCH, _TRIES = 0.08, 4 / 3, 10

_Box = tuple[float, float, float, float]


def decoded(raw: bytes, shape: Shape, share: float, random: np.random.Generator | None) -> Array:
    """Decode to uint8 CHW: a centre crop of `share`, or with `random` a random crop and flip."""
    channels, height, width = shape
    image = _opened(raw).convert("RGB" if channels == 3 else "L")
    box = random and _random_crop(image.size, width / height, random)
    box = box or _centre_crop(image.size, width / height, share)
    pixels = np.atleast_3d(image.resize((width, height), Image.Resampling.BILINEAR, box))
    return (pixels[:, ::-1] if random and random.integers(2) else pixels).transpose(2, 0, 1)


def decoded_as_trained(raw: bytes, shape: Shape, crop: Crop) -> Array:
    """Decode to uint8 CHW, with the test-time crop of the pretrained weights' library."""
    image = _opened(raw).convert("RGB" if shape[0] == 3 else "L")
    return np.atleast_3d(cropped(image, shape[1:], crop)).transpose(2, 0, 1)


def arrays_as_trained(images: Array, sides: Shape, crop: Crop) -> Array:
    """Apply that test-time crop to a uint8 NCHW batch."""
    planes = [cropped(Image.fromarray(x), sides, crop) for image in images for x in image]
    return np.stack(planes).reshape(*images.shape[:2], *sides)


def cropped(image: Image.Image, sides: Shape, crop: Crop) -> Image.Image:
    """Resize and then centre-crop, with the rounding of torchvision and timm."""
    height, width = sides
    tall, wide = (int(side / crop.share + 1e-6) for side in sides)
    if crop.keeps_aspect and tall * image.width > wide * image.height:
        wide = int(tall * image.width / image.height)
    elif crop.keeps_aspect:
        tall = int(wide * image.height / image.width)
    image = image.resize((wide, tall), INTERPOLATIONS.index(crop.interpolation))
    left, top = round((wide - width) / 2), round((tall - height) / 2)
    return image.crop((left, top, left + width, top + height))


def _opened(raw: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(raw), formats=_FORMATS)
        image.load()
    except Image.UnidentifiedImageError:
        raise ValueError("it is not an image") from None
    except (SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from error
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def _centre_crop(size: tuple[int, int], aspect: float, share: float) -> _Box:
    width = share * min(size[0], size[1] * aspect)
    left, top = (size[0] - width) / 2, max(0, size[1] - width / aspect) / 2
    return left, top, size[0] - left, size[1] - top


def _random_crop(size: tuple[int, int], aspect: float, random: np.random.Generator) -> _Box | None:
    """Choose a random resized crop, as in the Inception paper."""
    for _ in range(_TRIES):
        area = size[0] * size[1] * random.uniform(_MIN_AREA, 1)
        width = math.sqrt(area * aspect * _MAX_STRETCH ** random.uniform(-1, 1))
        if width <= size[0] and (height := area / width) <= size[1]:
            left, top = random.uniform(0, size[0] - width), random.uniform(0, size[1] - height)
            return left, top, left + width, top + height
    return None
