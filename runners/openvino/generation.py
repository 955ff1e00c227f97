"""Generates from a decoder's ONNX file as a stateful model, which keeps its cache to itself."""

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from openvino._offline_transformations import apply_make_stateful_transformation

from samegraph.backends.executable import ProgramBuilder
from samegraph.config.settings import Target
from samegraph.generation.contracts import Generator, LoadModule
from samegraph.generation.decoder import LOGITS, Decoder
from samegraph.graph.model import Array

from . import precision
from .attention import group_query_attention
from .runner import DEVICE, refusing, settings_for

_BEAM = "beam_idx"


def create(builder: ProgramBuilder, decoder: Decoder, load_module: LoadModule | None) -> Generator:
    core = ov.Core()
    if load_module:  # the file is samegraph's own export
        core.add_extension(group_query_attention())
    return OpenVinoGenerator(core, decoder, builder.target)


def _widen_cache(model: ov.Model, decoder: Decoder) -> None:
    """Make the cache float32. A float16 state cannot grow beyond its first, empty shape."""
    steps = ov.preprocess.PrePostProcessor(model)
    for name, each in decoder.cache.items():
        steps.input(name).tensor().set_element_type(ov.Type.f32)
        steps.output(each.output).tensor().set_element_type(ov.Type.f32)
    steps.build()


def _make_stateful(model: ov.Model, decoder: Decoder) -> None:
    """Turn the cache's inputs and outputs into state, as optimum-intel does.

    The fused attention kernel is used only if the cache is first reordered, as for beam search.
    """
    model.reshape({k: [-1, x.heads, -1, x.head_size] for k, x in decoder.cache.items()})
    beam = ops.parameter([-1], np.int32, name=_BEAM)
    beam.output(0).set_names({_BEAM})
    model.add_parameters([beam])
    for name in decoder.cache:
        readers = model.input(name).get_target_inputs()
        reordered = ops.gather(model.input(name), beam, 0)
        for reader in readers:
            reader.replace_source_output(reordered.output(0))
    model.validate_nodes_and_infer_types()
    apply_make_stateful_transformation(model, {k: x.output for k, x in decoder.cache.items()})
    batch = ops.gather(ops.shape_of(model.input("input_ids")), [0], 0)
    for state in (x for x in model.get_ops() if x.get_type_name() == "ReadValue"):
        _, heads, _, size = state.get_output_partial_shape(0)
        empty = ops.concat([batch, np.array([heads.get_length(), 0, size.get_length()])], 0)
        state.set_arguments([ops.broadcast(ops.constant(0, state.get_element_type()), empty)])
    model.validate_nodes_and_infer_types()


class OpenVinoGenerator(Generator):
    def __init__(self, core: ov.Core, decoder: Decoder, target: Target) -> None:
        self._decoder = decoder
        # By default the cache would be quantised to 8 bits.
        settings = settings_for(target) | {"KV_CACHE_PRECISION": "f32"}
        with refusing("read"):
            models = [core.read_model(x) for x in (decoder.file, decoder.encoder_file) if x]
            _widen_cache(models[0], decoder)
            _make_stateful(models[0], decoder)
        requests = []
        for model in models:
            precision.check_model(model)
            with refusing("compile"):
                compiled = core.compile_model(model, DEVICE, settings)
            precision.check_compiled(compiled, model, target.precision)
            requests.append(compiled.create_infer_request())
        self._request, self._encoder = requests[0], requests[-1]
        self._request.set_tensor(_BEAM, ov.Tensor(np.arange(decoder.batch_size, dtype=np.int32)))
        self._inputs = {name for port in models[0].inputs for name in port.names}

    def prefill(self, prompt: Array, source: Array | None) -> Array:
        if source is not None:
            with refusing("run"):
                self._encoder.infer([np.array(source)], share_outputs=True)
            for name in self._decoder.encoded:
                self._request.set_tensor(name, self._encoder.get_tensor(name))
        self._request.reset_state()
        return self.step(prompt, 0)

    def step(self, tokens: Array, position: int) -> Array:
        inputs = self._decoder.inputs_for(tokens, position)
        with refusing("run"):
            read = {name: x for name, x in inputs.items() if name in self._inputs}
            self._request.infer(read, share_inputs=True, share_outputs=True)
        self._logits = self._request.get_tensor(LOGITS).data[:, -1]
        return np.asarray(self._logits.argmax(1))

    def logits(self) -> Array:
        return np.array(self._logits)

    def weight_types(self) -> list[str]:
        return precision.weight_types(self._request.get_compiled_model())
