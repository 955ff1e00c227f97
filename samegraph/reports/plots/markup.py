"""Builds SVG as element trees, so that no name from a user's file can become markup."""

from typing import Any
from xml.etree.ElementTree import Element, SubElement

from samegraph.names import printable


def add(parent: Element, tag: str, text: str = "", **attributes: Any) -> Element:
    """Append a child element, and return it.

    In attribute names, underscores become hyphens, and a last one, as in `class_`, is dropped.
    """
    formatted = {
        name.rstrip("_").replace("_", "-"): f"{x:.1f}" if isinstance(x, float) else str(x)
        for name, x in attributes.items()
    }
    element = SubElement(parent, tag, formatted)
    element.text = printable(text) or None
    return element
