"""Measures `generate`: its time per token against each maker's own loop, and its memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

import samegraph
from samegraph.backends.catalogue import BACKENDS
from samegraph.enums import Mode
from samegraph.environments.addons import addon_folder
from samegraph.progress import Progress
from samegraph.stats.intervals import paired_ratio, time_of
from tests.support.commands import BENCH
from tests.support.exports import python_of

_CONTROLS = Path(__file__).with_name("controls")
_GENAI = "onnxruntime-genai==0.18.0"
# Two sessions of one 4-bit file differ by up to 7%, so several processes are timed.
_GENAI_REPEATS = 6
_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A Llama of TinyLlama's sizes, with 1.1 billion seeded parameters.
_SAVE_LARGE_MODEL = """
import sys, torch, transformers
torch.manual_seed(0)
sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=4, **sizes)
transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
"""


def _against_control(
    model: str, backend: str, control: str, rounds: int, repeats: int = 1, **variables: str
) -> None:
    """Time a backend and a control in the same rounds, and print their times per token."""
    runner = BACKENDS[backend].runners[Mode.INFER]
    variables["CONTROL_GENERATOR"] = str(_CONTROLS / f"generate_in_{control}.py")
    variables["CONTROL_RUNNER"] = runner.plugin
    framework = replace(runner.framework, variables=runner.framework.variables | variables)
    runner = replace(runner, framework=framework, plugin=str(_CONTROLS / "generate_runner.py"))
    BACKENDS[control] = replace(BACKENDS[backend], runners={Mode.INFER: runner})
    options = {"rounds": rounds, "repeats": repeats, "no_verify": True}
    results = samegraph.generate(model, backends=[backend, control], **options)
    results.assert_ok()
    own, other = ((row.phases or {}) for row in results.rows)
    ours, theirs = own["decode"].samples_ms, other["decode"].samples_ms
    if control == "transformers":  # its decode phase begins with another prefill
        steps = results.rows[1].new_tokens or 1
        theirs = [
            [whole - prefill / steps for whole, prefill in zip(*calls, strict=True)]
            for calls in zip(theirs, other["prefill"].samples_ms, strict=True)
        ]
    ratio = paired_ratio(ours, theirs)
    interval = " to ".join(f"{end:.2f}" for end in ratio.interval or ())
    times = f"{time_of(ours).value:.2f} | {time_of(theirs).value:.2f}"
    print(f"| {model} | {control} | {times} | {ratio.value:.2f} | {interval} |", flush=True)


def _transformers(rounds: int, folder: Path) -> None:
    for name in ("distilbert/distilgpt2", _LLAMA):
        _against_control(f"hf:{name}", "pytorch", "transformers", rounds, CONTROL_MODEL=name)


def _genai(rounds: int, folder: Path) -> None:
    python = python_of("pytorch")
    packages = str(addon_folder(_GENAI, python, "genai", True, Progress()))
    quiet = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for precision in ("fp32", "int4"):
        export = folder / precision
        flags = ["-m", _LLAMA, "-o", str(export), "-p", precision, "-e", "cpu", "-c", str(folder)]
        build = [python, "-m", "onnxruntime_genai.models.builder", *flags]
        variables = os.environ | quiet | {"PYTHONPATH": packages}
        build += ["--extra_options", "hf_token=false"]
        subprocess.run(build, env=variables, stdout=sys.stderr, check=True)
        model = str(export / "model.onnx")
        _against_control(
            model, "onnxruntime", "genai", rounds, _GENAI_REPEATS, CONTROL_PACKAGES=packages
        )


def _size(rounds: int, folder: Path) -> None:
    """Export, verify and time a large model, and sample the memory of all processes."""
    subprocess.run([python_of("pytorch"), "-c", _SAVE_LARGE_MODEL, folder / "llama"], check=True)
    weights = sum(file.stat().st_size for file in (folder / "llama").glob("*.safetensors"))
    generate = ["generate", "--rounds", str(rounds), "--new-tokens", "16"]
    for flags in (generate, ["verify", "--mode", "infer", "--batch-size", "1"]):
        began = time.monotonic()
        code, peak = _peak_rss([*flags, "--model", "hf:llama", "--backends", "onnxruntime"], folder)
        print(f"{flags[0]}: exit code {code} after {time.monotonic() - began:.0f} s")
        print(f"Weights {weights / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, {peak / weights:.2f}x")


def _peak_rss(flags: list[str], folder: Path) -> tuple[int, int]:
    """Run a command. Returns its exit code, and the largest sum of its processes' RSS."""
    peak = 0
    with psutil.Popen([*BENCH, *flags], cwd=folder) as command:
        while command.poll() is None:
            with suppress(psutil.Error):
                processes = [command, *command.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in processes))
            time.sleep(0.05)
    return command.returncode, peak


def main() -> None:
    measures = {"transformers": _transformers, "genai": _genai, "size": _size}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[options.what](options.rounds, Path(folder))


if __name__ == "__main__":
    main()
