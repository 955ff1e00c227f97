"""Builds HTML and SVG as trees, so that no name from a user's file can become markup."""

from typing import Any
from xml.etree.ElementTree import Element, SubElement

from samegraph.names import printable


def add(parent: Element, tag: str, text: str = "", **attributes: Any) -> Element:
    """An attribute's underscores become hyphens, but for a last one, as in `class_`."""
    spelt = {
        name.rstrip("_").replace("_", "-"): f"{x:.1f}" if isinstance(x, float) else str(x)
        for name, x in attributes.items()
    }
    element = SubElement(parent, tag, spelt)
    element.text = printable(text) or None
    return element
