"""Resumes early result files, which have no `cells`: only their rows show what was run.

Later files store an identity for each cell: a dict of its options and file hashes. This module
rebuilds what it can of one from the rows, for `resume.py` to compare.
"""

from typing import Any

from samegraph.config.identity import Identity, differences
from samegraph.config.options import LatencyOptions
from samegraph.enums import Mode, Status, Verdict
from samegraph.measurements.energy import EnergyOptions
from samegraph.privacy import without_home
from samegraph.results.records import Row
from samegraph.run_config import RunConfig

# These flags are compared only if they are given now, since rows hold their resolved values.
_WITH_DEFAULTS = ("--batch-size", "--rounds", "--steps")
LATER_FLAGS: Identity = {"--resolution": None, "--time-limit": None}
"""Flags that an earlier file does not mention, since it was run without them."""


def recount_cores(stored: dict[str, Any], current: dict[str, Any]) -> None:
    """Correct the stored core count, in which a core's two hyper-threads counted as two cores."""
    cores, usable = stored.get("cores", {}), current["cores"]["usable"]
    has_hyper_threads = current["cores"]["logical"] != current["cores"]["physical"]
    if has_hyper_threads and cores.get("usable") == min(2 * usable, cores.get("physical") or 0):
        cores["usable"] = usable


def differences_from(rows: list[Row], config: RunConfig, wanted: Identity) -> list[str]:
    """How the rows' settings differ from a new cell's identity."""
    stored = LATER_FLAGS | _identity_of_rows(rows)
    if not any(row.scenario for row in rows):
        stored["--latency-bound"] = None
    current = _narrowed(wanted)
    # A built-in network's default batch size is known without loading it, so compare that too.
    if config.model.kind == "zoo" and not (config.shapes or config.inputs):
        current["--batch-size"] = config.settings.batch_size or config.usual_batch
        stored["--input-size"] = next(iter(rows[0].shapes.values()), [])[1:]
        if config.data is None:
            stored["--num-classes"] = rows[0].classes
    return differences(stored, current)


def hashes_of(rows: list[Row]) -> Identity:
    """The graph hash and the name of the data set, as the rows record them."""
    return {"the network": rows[0].graph, "the data set": rows[0].dataset}


def _identity_of_rows(rows: list[Row]) -> Identity:
    """As much of a cell's identity as its rows show. The graph's hash covers shapes and classes."""
    row = next((row for row in rows if row.status == Status.OK), rows[0])
    identity: Identity = {
        "--model": without_home(row.model),
        "--mode": row.mode,
        "--batch-size": row.batch_size,
        "--pretrained": row.pretrained,
        "--device": row.device,
        "--precision": row.precision,
        "--threads": row.threads,
        "--seed": row.seed,
        "--replicas": row.replicas,
        "--transfers": row.transfers,
        "a data set": row.dataset is not None,
        "--against": row.variant == "against",
    }
    if row.variant != "against":
        # `named` is false for a backend that came from `all` or `installed`.
        identity["--backends"] = [each.label for each in rows if each.named]
        identity["--backends all"] = any(not each.named for each in rows)
    if row.mode == Mode.TRAIN:
        identity["--optimizer"] = row.optimizer
        identity["--weight-decay"] = row.weight_decay
        identity["--clip-norm"] = row.clip_norm or 0.0
    if row.variable_update:
        identity["--variable-update"] = row.variable_update
        identity["--bucket-mb"] = row.bucket_mb
    return identity | (_of_measurements(row) if row.status == Status.OK else {})


def _of_measurements(row: Row) -> Identity:
    """Infer the command and its flags from which measurements a successful row has."""
    if row.phases is None:
        return {"command": "verify"}
    identity: Identity = {}
    # A skipped gate shows --no-verify only if the row gives no other reason for it.
    if row.parity.detail is None:
        identity["--no-verify"] = row.parity.verdict == Verdict.SKIPPED
    if training := row.training:
        return identity | {
            "command": "train",
            "--learning-rate": training.learning_rate,
            "--lr-schedule": training.schedule,
            "--warmup-steps": training.warmup_steps,
            "--augment": training.augment,
            "--target-accuracy": training.target_accuracy,
            **({} if training.target_accuracy else {"--steps": len(training.losses)}),
        }
    if not row.phases:
        return identity | {"command": "evaluate"}
    phase = next(iter(row.phases.values()))
    command = "latency" if phase.percentiles is not None else "run"
    if row.data_format == "nhwc":  # a model without images has nchw, whatever was asked for
        identity["--data-format"] = "nhwc"
    return identity | {
        "command": "profile" if row.profile or "profile" in row.missing_phases else command,
        "--rounds": len(phase.samples_ms),
        "--memory": row.memory is not None,
        "--max-batch": row.max_batch is not None,
        "--scenario": row.scenario and row.scenario.name,
    }


def _narrowed(wanted: Identity) -> Identity:
    """A new cell's identity, in the terms that `_identity_of_rows` can be compared with."""
    identity = {k: x for k, x in wanted.items() if k not in _WITH_DEFAULTS or x is not None}
    # A row holds the rounds of all its repeats together.
    if "--rounds" in identity:
        identity["--rounds"] *= wanted["--repeats"]
    if identity["--data-format"] == "auto":
        del identity["--data-format"]
    return identity | {
        "--backends all": bool(wanted["backends from a group"]),
        "a data set": wanted["--dataset"] is not None,
        "--against": wanted["--against"] is not None,
    }


def can_be_kept(config: RunConfig, rows: list[Row], hashes: Identity) -> bool:
    """Whether the rows are known to match the config.

    Rows hash only the model, so they are never kept for a run that reads other files. `hashes`
    describes the model and data as they are loaded now.
    """
    reads_more = config.against or config.inputs or config.expect or config.checkpoint
    if reads_more or config.input_values or hashes.get("inferred inputs"):
        return False
    row = next((row for row in rows if row.status == Status.OK), None)
    # `train` and `evaluate` are the commands that stream data.
    if row and config.streams_data:
        return _is_same_training(config, row, hashes.get("test samples"))
    if row and row.phases:
        calls = sum(map(len, next(iter(row.phases.values())).samples_ms))
        wanted = max(config.settings.num_batches or 0, config.options[LatencyOptions].samples or 0)
        has_energy = row.energy or "energy" in row.missing_phases
        return calls >= wanted and bool(has_energy or not config.options[EnergyOptions].energy)
    return True


def _is_same_training(config: RunConfig, row: Row, test_samples: int | None) -> bool:
    """Whether the row was trained for as many steps, and scored on as many samples, as asked.

    Always false for `evaluate`, whose early results may have scored training data.
    """
    if not (config.hyperparameters and row.training):
        return False
    tested = row.test.samples if row.test else 0
    wanted = [count for count in (test_samples, config.eval_samples) if count is not None]
    steps = config.hyperparameters.schedule(row.training.steps_per_epoch).steps
    is_as_long = row.training.seconds_to_target is not None or steps == len(row.training.losses)
    return is_as_long and tested == min(wanted, default=tested)
