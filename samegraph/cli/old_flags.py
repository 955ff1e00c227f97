"""Turns the flags of the older suites into ours. docs/guide/migrating.md lists them."""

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
_SWITCHES = {
    "--forward-only": ["--mode", "infer"],
    "--use-fp16": ["--precision", "fp16"],
    "--distortions": ["--augment"],
    "--xla": ["--xla"],
}
_TRUTH = dict.fromkeys(("true", "t", "yes", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "0"), False
)
_FOR_MNIST = {"--model": "mnist_deep", "--dataset": "mnist"}


def translated(words: list[str], command: str | None) -> tuple[str, list[str]]:
    """With the command: if none is named, `train` where the flags ask for it, and else `run`."""
    typed = set(map(_name, words))
    is_mnist = any(name.startswith("--mnist-") for name in typed)
    if is_mnist and (of_others := typed & {"--batch-size", "--num-batches"}):
        raise UsageError(f"{min(of_others)} does not go with the --mnist flags; make it two runs")
    flags = _respelt(words)
    given = set(map(_name, flags))
    if is_mnist:
        flags += [f"{flag}={value}" for flag, value in _FOR_MNIST.items() if flag not in given]
    runs = {*map(flag_of, declared_options(WORKLOADS["run"].all_groups))}
    trains = {*map(flag_of, declared_options(WORKLOADS["train"].all_groups))}
    has_data = bool(given & {"--dataset", "--data-dir"})
    if command is None:
        learns = (
            is_mnist
            or given & (trains - runs)
            or (has_data and not given & (runs - trains - {"--num-batches"}))
        )
        command = "train" if learns else "run"
    if command == "train":
        flags = [_renamed(word, {"--num-batches": "--steps"}) for word in flags]
    return command, flags


def _name(word: str) -> str:
    return word.partition("=")[0].replace("_", "-") if word.startswith("--") else ""


def _renamed(word: str, names: dict[str, str]) -> str:
    name = _name(word)
    return names.get(name, name) + word[len(name) :]


def _respelt(words: list[str]) -> list[str]:
    """A switch may be negated with `no`, or be given a truth value. Its last mention counts."""
    flags: list[str] = []
    switches: dict[str, bool] = {}
    waiting = list(words)
    while waiting and waiting[0] != "--":
        name = _name(word := waiting.pop(0))
        plain = "--" + name.removeprefix("--no").lstrip("-")
        if plain not in _SWITCHES:
            flags.append(_renamed(word, _RENAMED))
            continue
        value = word[len(name) + 1 :].lower() if "=" in word else "true"
        if "=" not in word and waiting and waiting[0].lower() in _TRUTH:
            value = waiting.pop(0).lower()
        if value not in _TRUTH:
            raise UsageError(f"{word[: len(name)]} takes true or false, not {value!r}")
        switches[plain] = _TRUTH[value] == (name == plain)
    if switches.get("--forward-only") and "--mode" in map(_name, flags):
        raise UsageError("--forward_only means --mode infer; give one of them")
    return (
        flags + [x for name, is_on in switches.items() if is_on for x in _SWITCHES[name]] + waiting
    )
