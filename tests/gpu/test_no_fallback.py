"""A worker that is asked for CUDA and sees no GPU does not run on the CPU instead."""

import pytest

from samegraph.backends.catalogue import ALL, BACKENDS
from samegraph.config.settings import Target
from samegraph.errors import Unavailable


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("backend", ALL)
def test_a_framework_that_cannot_reach_the_gpu_never_falls_back(lab, backend, mode):
    worker = lab.worker(backend, mode)
    runner = BACKENDS[backend].runners[mode].plugin
    target = Target("cuda", 2)
    with pytest.raises(Unavailable, match="CUDA"):
        worker.rpc().start(
            variables={}, converter=f"converters.{backend}", runner=runner, target=target
        )
