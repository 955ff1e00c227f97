"""The reference's side of the parity gate for quantised and half-precision ONNX files.

One flipped rounding changes every later layer, so such a file's outputs say little about an
engine. The file is therefore cut into groups of nodes with no rounding inside, and each group is
held to its exact meaning on the reference's inputs.
"""
