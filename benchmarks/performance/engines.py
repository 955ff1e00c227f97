"""Times OpenCV, LiteRT, ExecuTorch and IREE in the same rounds as loops from their own guides."""

import argparse
from dataclasses import replace
from pathlib import Path

import samegraph
from runners.pytorch.backends import MODEL_SOURCES
from samegraph.backends.catalogue import BACKENDS
from samegraph.backends.definition import Backend, RunnerSpec
from samegraph.enums import Mode
from samegraph.stats.intervals import paired_ratio, time_of

_CONTROL = str(Path(__file__).with_name("controls") / "guide_loops.py")
_MODELS = (
    *("torchvision:resnet50", "torchvision:mobilenet_v2"),
    "hf:sentence-transformers/all-MiniLM-L6-v2",
)


def _add_control(engine: str) -> str:
    """Register the control of an engine as a backend, and return its name."""
    name, framework = f"{engine}-guide", BACKENDS[engine].runners[Mode.INFER].framework
    recipe = framework.recipes["cpu"]
    if engine in ("executorch", "litert"):  # their guides start from the PyTorch module
        packages = (*recipe.packages, "torchvision", *MODEL_SOURCES)
        recipe = replace(recipe, name=name, packages=packages)
    variables = framework.variables | {"CONTROL_ENGINE": engine}
    framework = replace(framework, name=name, recipes={"cpu": recipe}, variables=variables)
    BACKENDS[name] = Backend(_CONTROL, {Mode.INFER: RunnerSpec(framework, _CONTROL)})
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help="PyTorch modules")
    parser.add_argument("--backends", default="opencv,litert,executorch,iree")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=3, help="each in new processes")
    options = parser.parse_args()
    controls = {engine: _add_control(engine) for engine in options.backends.split(",")}
    backends = [*controls, *controls.values()]
    settings = {"rounds": options.rounds, "repeats": options.repeats, "no_verify": True}
    print("| Model | Backend | Its time, ms | The guide's loop, ms | Ratio | 95% interval |")
    for model in options.models:
        results = samegraph.benchmark(
            model, backends=backends, mode="infer", batch_size=1, **settings
        )
        results.assert_ok()
        samples = {row.backend: (row.phases or {})["inference"].samples_ms for row in results.rows}
        for engine, control in controls.items():
            ours, theirs = samples[engine], samples[control]
            ratio = paired_ratio(ours, theirs)
            interval = " to ".join(f"{end:.2f}" for end in ratio.interval or ())
            times = f"{time_of(ours).value:.1f} | {time_of(theirs).value:.1f}"
            print(f"| {model} | {engine} | {times} | {ratio.value:.2f} | {interval} |", flush=True)


if __name__ == "__main__":
    main()
