"""Checks a backend's generation: its nodes alone, and then its own loop with the cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from samegraph.backends.executable import Executable, ProgramBuilder
from samegraph.enums import Precision, Verdict
from samegraph.generation.decoder import LOGITS, Decoder
from samegraph.parity.checks.gate import check_graph, judge
from samegraph.parity.findings import Finding
from samegraph.parity.logits import logit_findings
from samegraph.parity.observation import OUTPUT, outputs_of
from samegraph.parity.reference_data import Case, ReferenceData
from samegraph.results.records import Parity

# The graphs whose nodes are checked alone, and what messages call them.
_GRAPHS = {"encoder": "the encoder", "prefill": "prefill", "step": "a decode step"}


def check_generation(
    builder: ProgramBuilder,
    decoder: Decoder,
    data: ReferenceData,
    loop: Executable,
    new_loop: Callable[[Decoder], Executable],
) -> Parity:
    """Run the parity gate on one backend.

    `loop` is the generation loop that will be timed, and `new_loop` builds one for another file.
    """
    if reference_error := data.reference_error:
        return reference_error
    passed = []
    for name, title in _GRAPHS.items():
        if name in decoder.graphs:
            graph = decoder.graph(name)
            parity = check_graph(builder, graph, data.of_graph(name), partial(builder.build, graph))
            if parity.verdict != Verdict.PASS:
                return replace(parity, detail=f"in {title}, {parity.detail}")
            passed.append(parity)
    parity = judge(
        _loop_checks(decoder, data, loop, new_loop), decoder.graph("step"), Precision.FP32
    )
    parity.caveat = data.notes.caveat if parity.verdict == Verdict.PASS else None
    for each in passed:
        parity.by_size_alone += [x for x in each.by_size_alone if x not in parity.by_size_alone]
        for name, share in each.node_shares.items():
            parity.node_shares[name] = max(share, parity.node_shares.get(name, 0))
    for part in ("nodes", "fusions"):
        if margins := [each.margins[part] for each in passed if part in each.margins]:
            parity.margins[part] = max(margins, key=lambda x: x["error"] / x["allowed"])
    return parity


def _loop_checks(
    decoder: Decoder,
    data: ReferenceData,
    loop: Executable,
    new_loop: Callable[[Decoder], Executable],
) -> Iterator[tuple[str, list[Finding]]]:
    found = _forced_run(decoder, next(data.cases("tokens")), loop)
    # A file that rounds its activations has a copy that does not, on which to check the cache.
    if (case := next(data.cases("float-tokens"), None)) and case.source:
        yield "program", found
        found = _forced_run(decoder, case, new_loop(replace(decoder, file=str(case.source.file))))
    yield from [("prefill", found[:1]), ("cache", found[1:2]), ("steps", found[2:])]


def _forced_run(decoder: Decoder, case: Case, loop: Executable) -> list[Finding]:
    # Generate from other tokens first. An entry that an earlier run left would otherwise be right.
    outputs_of(loop, {name: np.roll(array, 1, axis=-1) for name, array in case.inputs.items()})
    logits = outputs_of(loop, case.inputs)[LOGITS]
    expected, bound = case.expected[OUTPUT][LOGITS], case.bounds[OUTPUT][LOGITS]
    return logit_findings(logits, expected, bound, decoder.prompt_tokens)
