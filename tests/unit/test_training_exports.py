"""Which files count as exported in training mode."""

import onnx
import onnx.parser
import pytest

from samegraph.parity.against.training_exports import training_node


@pytest.mark.parametrize(
    ("inputs", "constants", "is_training"),
    [
        ("", "float ratio = {0.5}, bool training = {1}", True),
        ("", "float ratio = {0.5}, bool training = {0}", False),
        ("", "float ratio = {0}, bool training = {1}", False),
        (", float ratio", "bool training = {1}", True),
        (", bool training", "float ratio = {0.5}", False),
    ],
)
def test_dropout_counts_only_if_the_file_switches_it_on(tmp_path, inputs, constants, is_training):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[4] x{inputs}) => (float[4] y) <{constants}> {{ y = Dropout(x, ratio, training) }}
    """)
    onnx.save(model, tmp_path / "net.onnx")
    assert (training_node(tmp_path / "net.onnx") is not None) == is_training
