"""Makes the variant of a model that `--precision int8` runs, calibrated on the run's data."""

from dataclasses import replace
from pathlib import Path

from samegraph.config.model_spec import ModelSpec
from samegraph.datasets.loader import Loader
from samegraph.datasets.samples import samples_of
from samegraph.errors import UsageError
from samegraph.graph.flops import layer_count
from samegraph.graph.store import load_arrays, save_arrays
from samegraph.models.prepared_model import PreparedModel
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.user_model import UserModel
from samegraph.models.zoo_cache import ZooCache
from samegraph.run_config import RunConfig

_CALIBRATION_SAMPLES = 128
_RANDOM = (
    "The int8 model was calibrated on random inputs, so its speed is real and its accuracy is not."
    " Give --dataset or --inputs."
)
_ON_THE_ONLY_BATCH = (
    "The int8 model was calibrated on the only batch of {}, so its error on that batch is too low."
    " Give more samples."
)
_ON_TEST_SAMPLES = "The int8 model was calibrated on {} test samples, since {} has no others."


def quantised(
    config: RunConfig,
    model: PreparedModel,
    loader: Loader | None,
    reference: ReferenceClient,
    scratch: Path,
) -> PreparedModel:
    """Quantise the prepared float model, and prepare the result at the same shapes and inputs."""
    name = config.model.name
    if model.stored_precision:
        raise UsageError(
            f"--precision int8 takes a float32 model; {name} is {model.stored_precision}"
        )
    folder = scratch / "int8"
    # Calibrate on the last samples of `--inputs`, and leave the others to compare outputs on.
    count = min(map(len, model.samples.values()), default=0)
    split = count - min(count // 2, _CALIBRATION_SAMPLES)
    last = replace(model, samples={each: x[split:] for each, x in model.samples.items()})
    samples = samples_of(config, last, loader, _CALIBRATION_SAMPLES, "train")
    batches = [save_arrays(batch, folder) for batch in samples.batches]
    if model.graph.unsupported_reason and not model.ref.file:
        raise UsageError(f"{name} cannot be quantised: {model.graph.unsupported_reason}")
    source = model.ref.file or str(ZooCache(config.model, reference).onnx())
    path = folder / "model.onnx"
    service = reference.rpc(f"Quantising {name}")
    is_calibrated = service.quantise(source, batches, str(folder), str(path))
    graph = model.graph
    as_file = replace(
        config,
        model=ModelSpec("onnx", name, str(path), revision=model.revision),
        shapes={each: graph.types[each].shape for each in graph.model_inputs},
        pickled_module=None,
        inputs=None,
        is_timed=False,  # the float model has already been checked for inputs that need a value
    )
    variant = UserModel(as_file, reference, folder).prepared()
    if not variant.ref.quantised_products:
        raise UsageError(f"--precision int8: ONNX Runtime quantises no layer of {name}")
    given = load_arrays(model.ref.inputs, Path(model.ref.folder))
    if fed := {each: given[each] for each in graph.model_inputs if each in given}:
        variant.feed(fed, folder)
    warnings = list(model.warnings)
    if is_calibrated and not samples.source:
        warnings.append(_RANDOM)
    elif is_calibrated and not (loader or model.samples):
        warnings.append(_ON_THE_ONLY_BATCH.format(samples.source))
    elif is_calibrated and loader and config.streams_data and "train" not in loader.dataset.splits:
        warnings.append(_ON_TEST_SAMPLES.format(samples.count, samples.source))
    if (done := variant.ref.quantised_products) < (layers := layer_count(graph)):
        warnings.append(f"ONNX Runtime quantised only {done} of the {layers} layers with weights.")
    unseen = {each: x[:split] if is_calibrated else x for each, x in model.samples.items()}
    return replace(
        variant,
        shapes=model.shapes,
        input_values=model.input_values,
        dataset=model.dataset,
        samples=unseen,
        warnings=warnings,
    )
