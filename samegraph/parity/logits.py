"""Compares a language model's logits token by token. They are (batch, tokens, vocabulary)."""

from samegraph.graph.model import Array
from samegraph.parity.distance import distance
from samegraph.parity.findings import Finding, with_norms


def errors_by_token(actual: Array, expected: Array) -> list[float]:
    """The relative error at each position."""
    return [distance(actual[:, n], expected[:, n]).relative for n in range(expected.shape[1])]


def logit_findings(
    actual: Array, expected: Array, bound: float, prompt_tokens: int
) -> list[Finding]:
    """One finding for the logits after the prompt, and one for those after each further token."""
    findings = []
    for index in range(expected.shape[1]):
        own, right = actual[:, index], expected[:, index]
        relative, absolute = distance(own, right)
        what = f"the vector of logits after {prompt_tokens + index} tokens"
        finding = Finding(None, "forward", what, relative, bound, absolute=absolute)
        findings.append(with_norms(finding, own, right))
    return findings
