"""Small models and data sets in the working folder, and the command run on them."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from PIL import Image

from samegraph.cli.main import main
from samegraph.system.devices import find_device
from samegraph.system.machine import describe_machine
from tests.support.models.networks import Network

SAMPLES = Path(__file__).parent.parent / "samples"
ON_ONNXRUNTIME = "--backends onnxruntime --device cpu --threads 1"
TIMED = f"{ON_ONNXRUNTIME} --mode infer --rounds 1 --no-verify"
UNVERIFIED = f"{ON_ONNXRUNTIME} --no-verify"


def command(line):
    """Run it in this process. `said` is all that it printed, on one line."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = main(line.split())
    printed = out.buffer.getvalue().decode()
    said = " ".join(f"{printed} {err.getvalue()}".split())
    return SimpleNamespace(code=code, out=printed, said=said)


def succeeds(line):
    done = command(line)
    assert done.code == 0, done.said
    return done


def assert_refused(line, *words):
    """It exits with 2, says these words, and changes no file in the working folder."""
    before, done = files_here(), command(line)
    assert done.code == 2, done.said
    for each in words:
        assert each in done.said
    assert {name: files_here().get(name) for name in before} == before


def files_here():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def stored(name="r.json"):
    return json.loads(Path(name).read_text())


def save_with_external_data(network, name):
    data = Path(f"{name}.data")
    data.unlink(missing_ok=True)
    model = onnx.load(network.save(name))
    onnx.save(model, name, save_as_external_data=True, location=data.name, size_threshold=0)
    return data


def as_if_made_here(sample, name="r.json"):
    """Copy a sample of results, with this machine's hardware in place of its own."""
    plain, here = stored(SAMPLES / sample), describe_machine(find_device("cpu"), 1)
    plain["environment"] |= {key: here[key] for key in ("cpu", "cores", "memory_bytes")}
    Path(name).write_text(json.dumps(plain))
    return plain


def two_layers(activation="Relu"):
    network = Network(6)
    network.add("Gemm", network.weight(8, 6), network.weight(8), transB=1)
    return network.add(activation).classify()


def save_points(name="points.npz", count=200, seed=0):
    """Five classes with no test split. More of them begin with the same points."""
    labels = np.arange(count) % 5
    noise = np.random.default_rng(seed).normal(0, 0.4, (count, 6))
    np.savez(name, x=np.eye(6)[labels] + noise, y=labels)


COLOURS = [(200, 0, 0), (0, 200, 0), (0, 0, 200), (200, 200, 0), (0, 200, 200)]


def save_photos(root, colours_by_class, count=6, seed=0, size=(4, 4)):
    """A folder of noisy images of one colour for each class."""
    for name, colour in colours_by_class.items():
        random = np.random.default_rng([seed, *colour])
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            pixels = np.uint8(colour + random.integers(0, 50, (*size, 3)))
            Image.fromarray(pixels).save(Path(root, name, f"{number}.png"))
