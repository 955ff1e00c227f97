"""Maps a data set's classes to the outputs of a model."""

import re
import unicodedata
from collections import Counter

from samegraph.errors import UsageError
from samegraph.training.classifier import Classifier


def outputs_by_name(names: list[str], known: Classifier, outputs: int) -> list[int] | None:
    """Match each class to an output by name, or return None. `known` describes the weights."""
    if not known.class_names:
        return None
    table = _lookup_table(known)
    found = [table.get(name, table.get(_plain(name))) for name in names]
    if None not in found:
        return [number for number in found if number is not None]
    # Folders with numbers for names give the indices of the outputs.
    if _are_numbers(names) and not _are_numbers(known.class_names):
        numbers = [int(name) for name in names]
        return numbers if max(numbers) < outputs else None
    are_wordnet_ids = all(re.fullmatch(r"n\d{8}", name) for name in names)
    if are_wordnet_ids and not known.class_ids and len(names) == outputs == 1000:
        return list(range(outputs))  # ImageNet's classes are in the order of those ids
    return None


def outputs_by_order(names: list[str], known: Classifier, outputs: int) -> list[int]:
    """Match each class to an output by its folder's number or order. `names` are sorted as text."""
    if known.sorts_numbers_as_text or not _are_numbers(names):
        return list(range(len(names)))
    numbers = [int(name) for name in names]
    if max(numbers) < outputs:
        return numbers
    # Some numbers exceed the outputs, as when they count from 1, so use their numeric order.
    ranks = {number: rank for rank, number in enumerate(sorted(set(numbers)))}
    return [ranks[number] for number in numbers]


def check_order_is_certain(names: list[str], known: Classifier, outputs: int, model: str) -> None:
    """Raise unless `outputs_by_order` is right for weights that have been trained already."""
    if known.class_names:
        table = _lookup_table(known)
        unknown = next(name for name in names if name not in table and _plain(name) not in table)
        examples = ", ".join(map(repr, known.class_names[:3]))
        raise UsageError(f"{model} has no class {unknown!r}; its classes begin {examples}")
    is_numbered = _are_numbers(names) and not known.sorts_numbers_as_text
    if len(names) != outputs and not (is_numbered and max(map(int, names)) < outputs):
        advice = "" if known.sorts_numbers_as_text else "; name each folder by its output's number"
        raise UsageError(
            f"there are {len(names):,} class folders, and {model} has {outputs:,} classes with no"
            f" names, so the labels cannot be matched{advice}"
        )


def _are_numbers(names: list[str]) -> bool:
    return all(re.fullmatch(r"[0-9]{1,9}", name) for name in names)


def _plain(name: str) -> str:
    """Normalise a class name's case, accents and underscores, which folder names often change."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()


def _lookup_table(known: Classifier) -> dict[str, int]:
    """Map each unambiguous spelling of a class to its output.

    "tench, Tinca tinca" has three spellings: the whole name, and each part.
    """
    spellings = [
        {_plain(name), *map(_plain, name.split(",")), *known.class_ids[number : number + 1]}
        for number, name in enumerate(known.class_names)
    ]
    counts = Counter(spelling for own in spellings for spelling in own)
    table = {x: number for number, own in enumerate(spellings) for x in own if counts[x] == 1}
    exact = Counter(known.class_names)
    return table | {name: n for n, name in enumerate(known.class_names) if exact[name] == 1}
