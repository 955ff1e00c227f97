"""What the command installs for each GPU and driver, as `doctor` says it on a stand-in driver."""

import re
from dataclasses import replace
from pathlib import Path

from samegraph.files.cache import scratch_folder
from tests.support import fake_gpu
from tests.support.commands import bench
from tests.support.fake_gpu import GPUS, Gpu

_COLUMNS = (
    *("pytorch (infer, train)", "tensorflow (infer, train)", "mxnet (infer, train)"),
    *("onnxruntime (infer)", "onnxruntime (train)", "jax (infer, train)"),
)
_CUDA_12 = {"RTX 5090": 12080}
"""Where the first driver for that GPU is newer than 12.2."""


def _cell(report: str, title: str) -> str:
    diagnosis = " ".join(report.partition(f"\n{title}: ")[2].partition("\n\n")[0].split())
    if found := re.search(
        r"A run installs \S+==(\S+) into \S*?/?([a-z0-9-]+)-[0-9a-f]{16}", diagnosis
    ):
        return f"`{found[2]}` {found[1]}"
    return diagnosis.partition("; give a build")[0].replace("unsupported ", "unsupported: ")


def _line(driver: Path, gpu: Gpu, empty: Path) -> str:
    variables = fake_gpu.variables(driver, gpu) | {"SAMEGRAPH_ENVIRONMENTS": empty}
    report = bench("doctor", "--device", "cuda:0", **variables).stdout
    assert not empty.exists(), "something was downloaded"
    name = f"{gpu.name}, {gpu.gib} GB" + ("" if gpu.mode == "default" else f", {gpu.mode}")
    cells = [name, f"{gpu.cuda // 1000}.{gpu.cuda % 1000 // 10}"]
    return f"| {' | '.join(cells + [_cell(report, title) for title in _COLUMNS])} |"


def main() -> None:
    machines = [
        replace(gpu, cuda=cuda) for gpu in GPUS for cuda in (_CUDA_12.get(gpu.name, 12020), 13000)
    ]
    machines += [Gpu("RTX 3070", 86, 8), Gpu("A100", 80, 40, mode="exclusive")]
    print(f"| GPU | Driver's CUDA | {' | '.join(_COLUMNS)} |")
    with scratch_folder() as scratch:
        driver = fake_gpu.build_driver(scratch)
        for gpu in machines:
            print(_line(driver, gpu, scratch / "environments"), flush=True)


if __name__ == "__main__":
    main()
