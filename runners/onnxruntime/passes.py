"""Switches ONNX Runtime's graph transformers and rewrite rules off by name."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryFile

import onnx

from samegraph.backends.contracts import Program, Runner
from samegraph.config.settings import Target

from .runner import InferenceRunner
from .sessions import open_session, session_options

# Its log names every transformer, but not the rules that the rule-based transformers apply.
_REWRITE_RULES = (
    *("Pad_Fusion", "ConvAddFusion", "ConvMulFusion", "ConvBNFusion", "DivMulFusion"),
    *("GemmSumFusion", "GemmTransposeFusion", "MatMul_BatchNormalization_Fusion", "NotWhereFusion"),
    *("FuseReluClip", "LabelEncoderFusion", "ClipQuantRewrite", "ReluQuantRewrite"),
    *("EliminateIdentity", "EliminateSlice", "EliminateDropout", "UnsqueezeElimination"),
    *("ExpandElimination", "CastElimination", "PreShapeNodeElimination", "NoopElimination"),
)
_ANY_MODEL = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
_INFO, _STDERR = 1, 2


def names(target: Target) -> list[str]:
    """The rules come first, so that one is named rather than the transformer that applies it."""
    options = session_options(target)
    options.log_severity_level = _INFO
    # The library writes its log to the process's standard error, and not to `sys.stderr`.
    with TemporaryFile() as log, os.fdopen(os.dup(_STDERR)) as usual:
        os.dup2(log.fileno(), _STDERR)
        try:
            open_session(onnx.parser.parse_model(_ANY_MODEL).SerializeToString(), target, options)
        finally:
            os.dup2(usual.fileno(), _STDERR)
        log.seek(0)
        transformers = re.findall(r"GraphTransformer (\w+) modified", log.read().decode())
    # The last come first, since an earlier pass may only prepare the pattern for a faulty one.
    return [*_REWRITE_RULES, *reversed(dict.fromkeys(transformers))]


@contextmanager
def without(passes: list[str]) -> Iterator[Callable[[Program, Target], Runner]]:
    yield partial(InferenceRunner, opener=partial(open_session, disabled_passes=passes))
