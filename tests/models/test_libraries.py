"""Models that torchvision, timm and transformers build are loaded, exported and verified."""

import pytest

import samegraph

ON_BOTH = {"backends": "pytorch,onnxruntime", "mode": "infer", "device": "cpu", "batch_size": 2}


@pytest.mark.parametrize(
    ("model", "options", "parameters"),
    [
        # The published count, less a last layer of 1,000 classes and plus one of 10.
        ("torchvision:squeezenet1_1", {"num_classes": 10}, 1_235_496 - 990 * 513),
        ("timm:resnet10t", {"num_classes": 10}, 5_435_488 - 990 * 513),
    ],
)
def test_a_librarys_network_is_adjusted_and_passes(model, options, parameters):
    results = samegraph.verify(model, input_size=64, **options, **ON_BOTH)
    results.assert_ok()
    for row in results.rows:
        assert (row.parameters, list(row.shapes.values())) == (parameters, [[2, 3, 64, 64]])
