"""The JAX backend under the gate."""

import pytest


def assert_passes(parity):
    assert parity.verdict == "pass", parity.detail


@pytest.mark.parametrize("data_format", ["nhwc", "nchw"])
@pytest.mark.parametrize("mode", ["infer", "train"])
def test_parity_in_each_layout(lab, specimen, mode, data_format):
    assert_passes(lab.judge(specimen, "jax", mode, data_format=data_format))
