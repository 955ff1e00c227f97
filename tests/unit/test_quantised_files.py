"""Which files count as quantised."""

import onnx.parser
import pytest

from samegraph.onnx_io.file import has_quantised_operators


@pytest.mark.parametrize(
    ("body", "is_quantised"),
    [
        ("y = MatMul(x, x)", False),
        ("y = MatMulInteger(x, x)", True),
        ("y = com.microsoft.MatMulNBits(x, x, x)", True),
        ("y = If(x) <then_branch = branch () => (z) { z = QuantizeLinear(x, x) }>", True),
    ],
)
def test_integer_kernels_and_subgraphs_count(body, is_quantised):
    text = f'<ir_version: 8, opset_import: ["": 17]> net (x) => (y) {{ {body} }}'
    assert has_quantised_operators(onnx.parser.parse_model(text)) == is_quantised
