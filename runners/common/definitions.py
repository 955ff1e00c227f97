"""Short forms for declaring a backend. Plug-ins are named from `converters` and `runners`."""

from samegraph.backends.definition import NOT_DISTRIBUTED, Backend, DistributedSupport, RunnerSpec
from samegraph.backends.engine_options import EngineOption
from samegraph.enums import INFER_AND_TRAIN, Mode
from samegraph.environments.recipes import Framework


def for_both_modes(
    framework: Framework,
    converter: str,
    runner: str,
    distributed: DistributedSupport = NOT_DISTRIBUTED,
    only_on: str | None = None,
    options: tuple[EngineOption, ...] = (),
    generates: bool = False,
) -> Backend:
    """A backend whose runner infers and trains."""
    spec = RunnerSpec(framework, f"runners.{runner}", distributed, options, generates)
    return Backend(f"converters.{converter}", dict.fromkeys(INFER_AND_TRAIN, spec), only_on)


def for_inference(
    framework: Framework,
    converter: str,
    runner: str,
    only_on: str | None = None,
    options: tuple[EngineOption, ...] = (),
    generates: bool = False,
) -> Backend:
    """A backend that only infers."""
    spec = RunnerSpec(framework, f"runners.{runner}", options=options, generates=generates)
    return Backend(f"converters.{converter}", {Mode.INFER: spec}, only_on)
