"""What the export of a language model leaves in its folder."""

from dataclasses import dataclass

DECODER_FILE, ENCODER_FILE = "decoder.onnx", "encoder.onnx"


@dataclass(frozen=True)
class ExportInfo:
    """The facts about a language model that its ONNX files do not show."""

    parameters: int
    """The module's own count. The files store a tied weight once for each use."""
    vocabulary: int
    max_tokens: int | None
    """The longest sequence that the decoder takes, if it has a limit."""
