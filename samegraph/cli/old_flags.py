"""Translates the flags of older benchmark suites. docs/guide/migrating.md lists them."""

from samegraph.config.option_groups import declared_options, flag_of
from samegraph.errors import UsageError
from samegraph.workloads.registry import WORKLOADS

_RENAMED = {
    "--num-epochs": "--epochs",
    "--train-dir": "--checkpoint-dir",
    "--data-name": "--dataset",
    "--init-learning-rate": "--learning-rate",
    "--mnist-batch": "--batch-size",
    "--mnist-steps": "--steps",
}
# The older suites' on/off flags, and the arguments that each stands for when it is on.
_SWITCHES = {
    "--forward-only": ["--mode", "infer"],
    "--use-fp16": ["--precision", "fp16"],
    "--distortions": ["--augment"],
    "--xla": ["--xla"],
}
_TRUE, _FALSE = ("true", "t", "yes", "1"), ("false", "f", "no", "0")
_FOR_MNIST = {"--model": "mnist_deep", "--dataset": "mnist"}


def translated(words: list[str], command: str | None) -> tuple[str, list[str]]:
    """Return the command and its flags in samegraph's spelling.

    If no command is named, it is `train` where the flags ask for that, and otherwise `run`.
    """
    typed = set(map(_name, words))
    is_mnist = any(name.startswith("--mnist-") for name in typed)
    if is_mnist and (conflicting := typed & {"--batch-size", "--num-batches"}):
        raise UsageError(f"{min(conflicting)} does not go with the --mnist flags; make it two runs")
    flags = _with_our_names(words)
    given = set(map(_name, flags))
    if is_mnist:
        flags += [f"{flag}={value}" for flag, value in _FOR_MNIST.items() if flag not in given]
    run_flags = {*map(flag_of, declared_options(WORKLOADS["run"].all_groups))}
    train_flags = {*map(flag_of, declared_options(WORKLOADS["train"].all_groups))}
    has_data = bool(given & {"--dataset", "--data-dir"})
    if command is None:
        # --num-batches suits both commands: for `train`, it becomes --steps below.
        needs_run = given & (run_flags - train_flags - {"--num-batches"})
        needs_train = is_mnist or given & (train_flags - run_flags)
        command = "train" if needs_train or (has_data and not needs_run) else "run"
    if command == "train":
        flags = [_renamed(word, {"--num-batches": "--steps"}) for word in flags]
    return command, flags


def _name(word: str) -> str:
    """The flag in a word such as `--batch_size=8`, with hyphens. "" if the word is not a flag."""
    return word.partition("=")[0].replace("_", "-") if word.startswith("--") else ""


def _renamed(word: str, names: dict[str, str]) -> str:
    name = _name(word)
    return names.get(name, name) + word[len(name) :]


def _with_our_names(words: list[str]) -> list[str]:
    """Rename the flags. A switch may have a `no` prefix or a truth value, and its last use wins."""
    flags: list[str] = []
    switches: dict[str, bool] = {}
    remaining = list(words)
    while remaining and remaining[0] != "--":
        name = _name(word := remaining.pop(0))
        plain = "--" + name.removeprefix("--no").lstrip("-")
        if plain not in _SWITCHES:
            flags.append(_renamed(word, _RENAMED))
            continue
        value = word[len(name) + 1 :].lower() if "=" in word else "true"
        if "=" not in word and remaining and remaining[0].lower() in _TRUE + _FALSE:
            value = remaining.pop(0).lower()
        if value not in _TRUE + _FALSE:
            raise UsageError(f"{word[: len(name)]} takes true or false, not {value!r}")
        switches[plain] = (value in _TRUE) == (name == plain)
    if switches.get("--forward-only") and "--mode" in map(_name, flags):
        raise UsageError("--forward_only means --mode infer; give one of them")
    flags += [word for name, is_on in switches.items() if is_on for word in _SWITCHES[name]]
    return flags + remaining
