"""Tries this machine's GPU with the frameworks that are there, and writes one file to send back.

It downloads nothing. The commands run in order of importance, until the time is up.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from samegraph.backends.catalogue import BACKENDS
from samegraph.enums import Mode
from samegraph.environments.checkout import ROOT
from samegraph.errors import UsageError
from samegraph.files.cache import scratch_folder
from samegraph.privacy import redacted
from samegraph.results.records import RunResults
from samegraph.results.sharing import shareable
from samegraph.system.devices import Device, find_device
from samegraph.system.machine import describe_machine

_REPORT = Path("gpu-report.json")
_SECONDS = 440
_SECONDS_TO_STOP = 20
_MIN_SECONDS = 25
"""With less left, no further command is started."""
_VARIANTS = ("pytorch+cudagraphs", "onnxruntime+cudagraphs", "tensorflow+xla", "pytorch+compile")
_NO_REFERENCE = (
    "The export and the float64 reference need torch, torchvision and onnxscript in one Python; a"
    " CPU build will do. Add them to this Python, or run `python bench.py install` with a network."
)
_LOG_CHARACTERS = 4000
_NOT_A_FAULT = ("ok", "unsupported")


@dataclass
class Step:
    arguments: list[str]
    outcome: str = "not started, for lack of time"
    seconds: float = 0
    output: str = ""
    results: dict[str, Any] | None = None
    logs: dict[str, str] = field(default_factory=dict)
    """The end of each log that the output points to."""


def _steps(device: Device, diagnosis: str) -> list[Step]:
    """For the backends that `doctor` has found ready."""
    ready = re.findall(r"^(\w+) \((.*)\): ready", diagnosis, re.M)
    working = {
        mode: [name for name, modes in ready if mode in modes] for mode in ("infer", "train")
    }

    def run(model: str, mode: str, names: list[str], *flags: str) -> list[Step]:
        arguments = ["--model", model, "--mode", mode, "--backends", ",".join(names), *flags]
        return [Step([*arguments, "--rounds", "6", "--reverify"])] if names else []

    def variants(mode: str) -> list[str]:
        return [
            name
            for name in _VARIANTS
            if name.partition("+")[0] in working[mode]
            and mode in BACKENDS[name].runners
            and device.kind in BACKENDS[name].devices(Mode(mode))
        ]

    narrow = ("tf32", "bf16") if (device.capability or (0, 0)) >= (8, 0) else ()
    steps = [
        *run("lenet", "train", working["train"]),
        *run("googlenet", "infer", working["infer"]),
        *run("resnet20", "train", working["train"], "--precision", "fp16"),
        *run("googlenet", "train", working["train"]),
        *run("lenet", "train", variants("train")),
        *run("lenet", "infer", working["infer"], "--memory", "--energy", "--duration", "2"),
    ]
    for precision in narrow:
        steps += run("resnet20", "infer", working["infer"], "--precision", precision)
    return steps + run("lenet", "infer", variants("infer"))


def _carry_out(step: Step, device: Device, deadline: float, folder: Path) -> None:
    began, file = time.monotonic(), folder / "results.json"
    file.unlink(missing_ok=True)
    is_doctor = step.arguments[0] == "doctor"
    flags = ["--device", str(device), "--no-install", *([] if is_doctor else ["--json", str(file)])]
    command = [sys.executable, str(ROOT / "bench.py"), *step.arguments, *flags]
    streams: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **streams) as process:
        try:
            step.output, _ = process.communicate(timeout=deadline - began)
            step.outcome = "passed" if process.returncode == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            step.output, step.outcome = _stopped(process), "stopped, for lack of time"
    step.seconds = round(time.monotonic() - began)
    if file.exists():
        step.results = json.loads(file.read_text(encoding="utf-8"))
        statuses = [row["status"] for row in step.results["results"]]
        is_whole = not (step.results["errors"] or step.results["interrupted"])
        if step.outcome == "FAILED" and is_whole and set(statuses) <= set(_NOT_A_FAULT):
            step.outcome = "passed, where supported"
    for path in map(Path, re.findall(r"/\S+\.log", step.output)):
        if path.is_file():
            step.logs[path.name] = path.read_text(errors="replace")[-_LOG_CHARACTERS:]


def _stopped(process: "subprocess.Popen[str]") -> str:
    """Its output. Asked to stop, the command saves the rows that it has."""
    process.send_signal(signal.SIGTERM)
    try:
        return process.communicate(timeout=_SECONDS_TO_STOP)[0]
    except subprocess.TimeoutExpired:
        process.kill()
        return "it did not stop when asked to"


def _write(steps: list[Step], device: Device, path: Path) -> None:
    """Without home folders, host names or credentials, as the results in it already are."""
    shared = [
        replace(x, output=redacted(x.output), logs={k: redacted(v) for k, v in x.logs.items()})
        for x in steps
    ]
    machine = shareable(RunResults(environment=describe_machine(device, 0))).environment
    report = {"machine": machine, "steps": [asdict(step) for step in shared]}
    path.write_text(json.dumps(report, indent=1), encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="mps" if sys.platform == "darwin" else "cuda:0")
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="when to stop")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    try:
        device = find_device(options.device)
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")
    doctor = Step(["doctor", "--backends", "all,jax"])
    with scratch_folder() as scratch:
        _carry_out(doctor, device, deadline, scratch)
        has_reference = "export and reference: ready" in doctor.output
        steps = [doctor, *(_steps(device, doctor.output) if has_reference else ())]
        if not has_reference:
            print(_NO_REFERENCE)
        # A framework that is not installed is no fault.
        doctor.outcome = "FAILED" if "BROKEN" in doctor.output or len(steps) == 1 else "passed"
        for step in steps:
            if step is not doctor and deadline - time.monotonic() > _MIN_SECONDS:
                _carry_out(step, device, deadline, scratch)
            print(f"{step.outcome} ({step.seconds} s): {' '.join(step.arguments)}", flush=True)
            _write(steps, device, _REPORT)
    print(f"Wrote {_REPORT}")
    return 1 if any(step.outcome == "FAILED" for step in steps) else 0


if __name__ == "__main__":
    sys.exit(main())
