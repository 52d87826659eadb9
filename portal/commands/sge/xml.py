"""Prints XML in Grid Engine's layout.

An element is a pair of tag and content. The tag may include attributes. The content is a list or an
iterator of elements, `Written` elements, a value, or None to leave the element out.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple
from xml.sax.saxutils import escape

from portal.commands.common.call import Call
from scheduling.core.errors import printable

Element = tuple[str, object]
_SCHEMA = "http://arc.liv.ac.uk/repos/darcs/sge/source/dist/util/resources/schemas/qstat/qstat.xsd"


class Written(NamedTuple):
    """Elements that `to_text` has written already, so that they could be sorted."""

    texts: Iterable[str]


def to_text(element: Element, depth: int) -> str:
    return "\n".join(_lines(element, depth))


def _lines(element: Element, depth: int) -> Iterator[str]:
    tag, content = element
    indent = "  " * depth
    end = f"</{tag.split()[0]}>"
    if isinstance(content, Written):
        yield from chain([f"{indent}<{tag}>"], content.texts, [indent + end])
    elif isinstance(content, list | Iterator):
        yield f"{indent}<{tag}>"
        for child in content:
            yield from _lines(child, depth + 1)
        yield indent + end
    elif content is not None:
        yield f"{indent}<{tag}>{escape(printable(str(content)))}{end}"


def print_document(call: Call, root: Element) -> None:
    call.print_each(chain(["<?xml version='1.0'?>"], _lines(root, 0)))


def print_info(call: Call, children: Sequence[Element], root: str = "job_info") -> None:
    """Print a document of qstat, whose root element names Grid Engine's schema."""
    print_document(call, (f'{root}  xmlns:xsd="{_SCHEMA}"', list(children)))
