"""`generate` on ONNX decoders."""

import numpy as np
import pytest

import samegraph
from samegraph.graph.store import load_arrays, refer_to_mapped, save_arrays
from samegraph.models import size_check
from samegraph.onnx_io.file import open_onnx, weight_counts
from tests.support.models.decoders import FILE_FAULTS, POSITIONS, WIDTH, growing, in_place
from tests.support.models.networks import parsed

pytestmark = pytest.mark.usefixtures("warm_reference")

SMALL = {"prompt_tokens": 5, "new_tokens": 3, "rounds": 1, "device": "cpu", "threads": 1}


def outcomes(model, backends, **options):
    rows = samegraph.generate(model, backends=backends, **SMALL | options).rows
    return [row.problem or row.parity.verdict for row in rows]


def test_a_growing_cache_runs_on_every_backend(tmp_path):
    backends = "onnxruntime,openvino,pytorch,jax,tensorflow"
    assert outcomes(growing(tmp_path / "d.onnx"), backends, batch_size=2) == ["pass"] * 5


def test_a_merged_decoder_takes_each_branch(tmp_path):
    path = growing(tmp_path / "d.onnx", is_merged=True)
    assert outcomes(path, "onnxruntime,pytorch") == ["pass", "pass"]


def test_group_query_attention_with_its_own_rotation(tmp_path):
    assert outcomes(in_place(tmp_path / "d.onnx"), "onnxruntime,openvino,pytorch") == ["pass"] * 3


def test_four_bits_run_only_in_the_engines_own_kernels(tmp_path):
    path = in_place(tmp_path / "d.onnx", has_four_bits=True)
    engine, converter = samegraph.generate(path, backends="onnxruntime,pytorch", **SMALL).rows
    margins = engine.parity.margins
    assert (engine.parity.verdict, engine.parity.caveat) == ("pass", None)
    # The file rounds its activations, so its cache is checked on a copy that does not.
    assert margins["cache"]["allowed"] < 1e-4 < margins["program"]["error"]
    assert converter.reason.startswith("only engines that read ONNX")


def test_half_precision_runs_on_both_engines(tmp_path):
    path = growing(tmp_path / "d.onnx", dtype="float16")
    assert outcomes(path, "onnxruntime,openvino") == ["pass", "pass"]


def test_packed_weights_count_by_their_values(tmp_path):
    plain = open_onnx(in_place(tmp_path / "plain.onnx"))
    packed = open_onnx(in_place(tmp_path / "packed.onnx", has_four_bits=True))
    assert sum(weight_counts(packed)) == sum(weight_counts(plain)) + WIDTH  # the scales


def test_positions_from_the_caches_length_rule_out_a_fixed_cache(tmp_path):
    path = growing(tmp_path / "d.onnx", has_positions=False)
    engine, converter = outcomes(path, "onnxruntime,pytorch")
    assert engine == "pass"
    assert converter.startswith("unsupported")
    assert "position_ids" in converter


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("fault", FILE_FAULTS)
def test_a_fault_in_the_files_cache_is_blamed_on_the_file(tmp_path, fault, dtype):
    path = growing(tmp_path / "d.onnx", fault, dtype=dtype)
    (row,) = samegraph.generate(path, backends="onnxruntime", **SMALL).rows
    assert (row.status, row.parity.part, row.parity.cause) == ("mismatch", "own-cache", "exporter")


def test_a_cache_that_has_no_effect_is_named_as_unchecked(tmp_path):
    path = in_place(tmp_path / "d.onnx", value_scale=1e-7)
    results = samegraph.generate(path, backends="onnxruntime", **SMALL)
    assert "passed, but its cache was checked only for gross faults" in " ".join(
        str(results).split()
    )


def test_lengths_make_a_sweep_with_memory(tmp_path):
    options = SMALL | {"prompt_tokens": [1, 4], "memory": True}
    results = samegraph.generate(in_place(tmp_path / "d.onnx"), backends="onnxruntime", **options)
    results.assert_ok()
    assert [(row.prompt_tokens, row.new_tokens) for row in results.rows] == [(1, 3), (4, 3)]
    assert all(row.memory.host_loading_bytes for row in results.rows)
    assert "decode, 4 prompt tokens" in str(results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_tokens": POSITIONS}, f"takes {POSITIONS} tokens at most"),
        ({"precision": "bf16"}, "drop --precision"),
        ({"shape": "1x8"}, "no --shape"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        samegraph.generate(growing(tmp_path / "d.onnx"), backends="onnxruntime", **SMALL | options)


def test_a_backend_that_does_not_generate_says_so(tmp_path):
    outcome = outcomes(growing(tmp_path / "d.onnx"), "onnxruntime,mxnet")
    assert outcome == ["pass", "unsupported: the mxnet backend does not generate"]


def test_a_file_without_a_cache_is_refused(tmp_path):
    path = parsed(tmp_path / "d.onnx", "g (float[2] x) => (float[2] y) { y = Tanh(x) }")
    with pytest.raises(ValueError, match="export the model with its cache"):
        samegraph.generate(path, backends="onnxruntime", **SMALL)


def test_a_run_that_cannot_fit_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(size_check, "available_memory", lambda: 5 * 10**8)
    monkeypatch.setattr(size_check, "LARGE_WEIGHTS", 0)
    with pytest.raises(ValueError, match=r"needs about 1\.0 GB .* 0\.5 GB is free"):
        samegraph.generate(growing(tmp_path / "d.onnx"), backends="onnxruntime", **SMALL)


def test_mapped_weights_are_stored_as_pointers(tmp_path):
    values = np.arange(2**18, dtype=np.float32)
    values.tofile(tmp_path / "data")
    mapped = np.asarray(np.memmap(tmp_path / "data", np.float32, "r", 16, (8, 2**14)))
    referring = refer_to_mapped({"w": mapped}, tmp_path / "first")
    index = save_arrays(referring, tmp_path / "second")
    assert index == save_arrays({"w": mapped.copy()}, tmp_path / "copied")
    assert sum(x.stat().st_size for x in (tmp_path / "second/tensors").iterdir()) < 1000
    np.testing.assert_array_equal(load_arrays(index, tmp_path / "second")["w"], mapped)
