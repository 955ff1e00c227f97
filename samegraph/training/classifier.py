"""What trained weights expect of their images, and what their outputs mean."""

from dataclasses import dataclass, field

INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""The resampling filters, in the order of Pillow's numbers for them."""


@dataclass(frozen=True)
class Crop:
    """How an image is resized, and its centre then cropped to give the input."""

    share: float
    """The input's side over the resized image's."""
    interpolation: str
    keeps_aspect: bool = True
    """Whether the shorter side is resized, rather than both."""

    @property
    def is_valid(self) -> bool:
        """Whether the share is plausible, and the interpolation is known."""
        return 0.1 <= self.share <= 10 and self.interpolation in INTERPOLATIONS


@dataclass(kw_only=True)
class Classifier:
    """The classes and preprocessing of trained weights. What is not known is empty.

    It comes from a library, a checkpoint or an ONNX file's metadata.
    """

    classes: int | None = None
    class_names: list[str] = field(default_factory=list)
    class_ids: list[str] = field(default_factory=list)
    """Second names for the same classes, such as ImageNet's n01440764."""
    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)
    """Like `mean`, it has one value for each channel, for pixels from 0 to 1."""
    crop: Crop | None = None
    trained_on: str | None = None
    """The digest of the data set, with its test split, that samegraph trained it on."""
    sorts_numbers_as_text: bool = False
    """Whether numbered class folders were sorted as text (10 before 2), as in early checkpoints."""
