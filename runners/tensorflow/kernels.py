"""Finds operators without a kernel, which TensorFlow would crash on or silently run on the CPU."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels

from samegraph.errors import Unsupported

_PRODUCT = re.compile("Conv|MatMul|RNN|LSTM")
_NOT_KERNELS = re.compile("Placeholder|While|If|PartitionedCall")
_REFUSAL = re.compile(
    r"No (registered '\w+' )?OpKernel[^\n]*|Detected unsupported operations[^\n]*"
    r"|Could not find device for node[^\n]*"
)


def explained(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except tf.errors.OpError as error:
            if not (refusal := _REFUSAL.search(error.message)):
                raise
            raise Unsupported(f"TensorFlow lacks a kernel: {refusal[0][:240]}") from error

    return call


def without_kernel(operations: Iterable[tf.Operation], device: str) -> list[str]:
    """The arithmetic that the device has no kernel for. A product is refused."""
    kinds = {
        (operation.type, _type_attributes(operation))
        for operation in operations
        if any(output.dtype.is_floating for output in operation.outputs)
        and not _NOT_KERNELS.search(operation.type)
    }
    missing = sorted({op for op, types in kinds if not _has_kernel(op, types, device)})
    if products := [op for op in missing if _PRODUCT.search(op)]:
        raise Unsupported(f"TensorFlow would run {', '.join(products)} on the CPU")
    return missing


def _type_attributes(operation: tf.Operation) -> tuple[tuple[str, int], ...]:
    attributes = operation.node_def.attr
    return tuple(
        sorted((name, attributes[name].type) for name in attributes if attributes[name].type)
    )


@cache
def _has_kernel(op: str, types: tuple[tuple[str, int], ...], device: str) -> bool:
    given = dict(types)
    return any(
        all(
            given[constraint.name] in constraint.allowed_values.list.type
            for constraint in kernel.constraint
            if constraint.name in given
        )
        for kernel in kernels.get_registered_kernels_for_op(op).kernel
        if kernel.device_type in (device, "DEFAULT")
    )
