"""The parity gate: checks that a backend computes the canonical graph, or finds where it fails.

These terms are used throughout the package, and docs/reference/parity.md explains the method.

- Reference: the canonical graph, evaluated in float64 by PyTorch.
- Case: one test of a backend, made of a graph, its inputs, its expected results and their bounds.
- Part: one check of the gate, such as "nodes" (each node alone) or "program" (the whole graph).
- Kind: whether a result is an output, a gradient or a running statistic of batch norm.
- Rounding: as a unit, the relative error of rounding once to float32, which is 2**-24.
- Noise: how far a result moves when the inputs and weights are perturbed by a few roundings.
- Bound: the relative error that a tensor is allowed, usually a multiple of its noise.
- Floor: the minimum divisor of a relative error, for a tensor whose true value is near zero.
- Flip: a discrete decision that rounding changes, such as whether a ReLU is on.
- Cotangent: the gradient of the loss with respect to an output, supplied as an input.
- Narrow precision: one with fewer bits than float32, that is tf32, fp16 or bf16.
"""
