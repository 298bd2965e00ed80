"""Builds the page as a tree. Its text is escaped on writing, so none can become markup."""

from xml.etree.ElementTree import Element

from warp.text import printable

Child = Element | str | None


def tag(selector: str, /, *children: Child, **attributes: str | float) -> Element:
    """`selector` is a tag and its classes, such as `p.note`. In attribute names `_` means `-`."""
    name, *classes = filter(None, selector.split("."))
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        shown = printable(value) if isinstance(value, str) else f"{round(value, 1):.8g}"
        element.set(key.replace("_", "-"), shown)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element
