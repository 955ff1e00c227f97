"""The relative error that the gate allows each whole-program gradient of a model."""

import sys
from contextlib import closing
from statistics import median

from samegraph.enums import Mode
from samegraph.files.cache import new_log_folder, scratch_folder
from samegraph.ipc.launcher import Launcher
from samegraph.models.preparation import prepare
from samegraph.models.reference_client import ReferenceClient
from samegraph.parity.observation import GRADIENT
from samegraph.parity.reference_data import ReferenceData
from samegraph.progress import Progress
from tests.support.configs import configs_of

_MODELS = ("resnet20", "resnet50", "resnet152", "googlenet", "inception4", "vit_b_16")


def main() -> None:
    print("| Network | Gradients | Median bound | Widest bound |")
    for config in configs_of("verify", model=sys.argv[1:] or _MODELS, mode="train", device="cpu"):
        settings = config.target.threads, new_log_folder(), Progress(), config.model.packages()
        reference = ReferenceClient(config.target, Launcher({}, True, *settings), Progress())
        with closing(reference), scratch_folder() as scratch:
            prepare(config, reference, scratch).generate_reference_data(
                reference, [Mode.TRAIN], scratch
            )
            case = ReferenceData(scratch / "train").program()
        assert case is not None
        bounds = case.bounds[GRADIENT].values()
        figures = f"{len(bounds)} | {median(bounds):.1e} | {max(bounds):.1e}"
        print(f"| `{config.model.name}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
