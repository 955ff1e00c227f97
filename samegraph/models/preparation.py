"""Prepares a run's model, from the zoo's cache or from the user's own file or module."""

from pathlib import Path

from samegraph.enums import Mode
from samegraph.ipc.model_ref import ModelRef
from samegraph.models.prepared_model import PreparedModel, reference_batch_size
from samegraph.models.reference_client import ReferenceClient
from samegraph.models.size_check import ModelSize, check_size
from samegraph.models.zoo_cache import ZooCache
from samegraph.run_config import RunConfig


def prepare(config: RunConfig, reference: ReferenceClient, scratch: Path) -> PreparedModel:
    """Build the model's graph at the configured shapes. Its files go into `scratch`."""
    if Mode.GENERATE in config.modes:
        from samegraph.models.decoder_model import DecoderModel  # slow to import

        return DecoderModel(config, reference, scratch).prepared()
    # A zoo model with the user's shapes or values is prepared like a user's ONNX file.
    has_own_inputs = config.shapes or config.inputs or config.expect or config.input_values
    if config.model.kind != "zoo" or has_own_inputs:
        from samegraph.models.user_model import UserModel  # slow to import

        return UserModel(config, reference, scratch).prepared()
    cache = ZooCache(config.model, reference)
    ref = ModelRef(config.model)
    size = config.settings.batch_size or config.usual_batch or 1
    small = reference_batch_size(size)
    # The identity is empty, not None: a zoo model's parity verdict depends on its graph alone.
    prepared = PreparedModel(cache.graph(size), size, ref, lambda: (cache.graph(small), ref), ())
    check_size(config, ModelSize(prepared.graph.parameter_count))
    if config.model.size:
        graph = prepared.graph
        prepared.shapes = {name: list(graph.types[name].shape) for name in graph.model_inputs}
    return prepared
