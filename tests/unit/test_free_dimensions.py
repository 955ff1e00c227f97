"""Free dimensions get sizes from their names, from expressions, and by trying."""

from functools import partial

import numpy as np
import pytest

from samegraph.onnx_io.file import open_onnx
from samegraph.onnx_io.from_onnx import try_import
from samegraph.onnx_io.inputs import Declared, ShapeRequest, declared_inputs, resolve
from samegraph.onnx_io.size_search import fitting_inputs, guess_warnings, with_guesses_named
from tests.support.models.networks import normal, parsed


def shapes(inputs):
    return [kind.shape for kind in inputs.types.values()]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("past_length + 1", 11),
        ("past_length + sequence_length", 14),
        ("total_sequence_length", 14),
        ("(past_length - 1)//2 + 1", 5),
        ("ceiling(past_length/4)", 3),
        ("Max(past_length, 32)", 32),
        # None of these is arithmetic that gives a size, so each is a plain name.
        ("past_length - 20", 128),
        ("past_length ** past_length", 128),
        ("exit(past_length)", 128),
        ("seq-len", 128),
    ],
)
def test_a_dimension_that_an_expression_names_is_worked_out(name, size):
    dims = {"mask": (1, name), "past": (1, "past_length"), "ids": (1, "sequence_length")}
    declared = {key: Declared(each, "int64") for key, each in dims.items()}
    request = ShapeRequest(None, {"past_length": (10,), "ids": (1, 4)})
    assert resolve(declared, request).types["mask"].shape == (1, size)


def search(tmp_path, text, batch_size=None, **weights):
    file = open_onnx(parsed(tmp_path / "net.onnx", text, **weights))
    resolved = partial(resolve, declared_inputs(file.model.graph), ShapeRequest(batch_size))
    first = resolved({})
    return first, fitting_inputs(first, resolved, lambda inputs: try_import(file, inputs, {}))


def test_a_length_grows_until_the_filter_fits(tmp_path):
    text = "g (float[batch, 1, sequence] x) => (float[a, b, c] y) { y = Conv(x, w) }"
    first, found = search(tmp_path, text, w=normal(4, 1, 300))
    assert shapes(found) == [(2, 1, 300)]
    (warning,) = guess_warnings(first, found)
    assert "300 for sequence is a guess" in warning
    assert "--shape sequence=N" in warning


def test_a_length_grows_until_it_can_be_reflected(tmp_path):
    text = """g (float[batch, n] x) => (float[a, b] y) { y = Pad <mode = "reflect"> (x, pads) }"""
    _, found = search(tmp_path, text, pads=np.int64([0, 200, 0, 200]))
    assert shapes(found) == [(2, 224)]


def test_a_length_grows_until_a_scan_has_a_step(tmp_path):
    text = """g (float[length] x) => (float[a] y) {
        rest = Slice(x, start, end)
        y = Scan <num_scan_inputs = 1, body = b (float u) => (float v) { v = Neg(u) }> (rest) }"""
    _, found = search(tmp_path, text, start=np.int64([240]), end=np.int64([2**40]))
    assert shapes(found) == [(256,)]


@pytest.mark.parametrize(
    ("name", "dims", "shape"),
    [
        ("waveforms", ("batch", "N"), (2, 16_000)),
        ("input_values", ("batch", "sequence_length"), (2, 16_000)),
        ("audio", ("batch", 80, "time"), (2, 80, 128)),
        ("audio_embedding", ("batch", "N"), (2, 128)),
    ],
)
def test_a_waveform_gets_a_second_of_audio(name, dims, shape):
    assert shapes(resolve({name: Declared(dims, "float32")}, ShapeRequest(None))) == [shape]


def test_a_size_that_the_model_holds_is_preferred_to_broadcasting(tmp_path):
    text = """g (float[batch, steps, features] x) => (float[a, b, c] y) {
        placed = Add(x, positions)  y = MatMul(placed, w) }"""
    _, found = search(tmp_path, text, positions=normal(77, 1), w=normal(40, 5))
    assert shapes(found) == [(2, 77, 40)]


def test_the_sides_of_an_image_change_together(tmp_path):
    text = """g (float[batch, 3, height, width] x) => (float[a, b] y) {
        flat = Flatten(x)  y = MatMul(flat, w) }"""
    _, found = search(tmp_path, text, w=normal(3 * 50 * 50, 2))
    assert shapes(found) == [(2, 3, 50, 50)]


def test_a_batch_size_that_is_built_in_is_found_unless_another_is_given(tmp_path):
    text = "g (float[batch, 2, 3] x) => (float[batch, 6] y) { y = Reshape(x, shape) }"
    assert shapes(search(tmp_path, text, shape=np.int64([5, 6]))[1]) == [(5, 2, 3)]
    assert search(tmp_path, text, batch_size=2, shape=np.int64([5, 6]))[1] is None


def test_if_no_size_fits_the_error_says_that_it_was_a_guess(tmp_path):
    text = """g (float[1, sequence] x) => (float[a, b] y) {
        left = MatMul(x, five)  right = MatMul(x, seven)  y = Add(left, right) }"""
    first, found = search(tmp_path, text, five=normal(5, 2), seven=normal(7, 2))
    assert found is None
    message = with_guesses_named("it does not fit", first)
    assert "128 for sequence is a guess" in message
    assert message.endswith("--shape sequence=N")
