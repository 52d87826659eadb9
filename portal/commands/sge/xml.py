"""Writing Grid Engine's XML. An element is (tag, content), and a tag may carry attributes."""

from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from portal.commands.common.call import Call
from scheduling.core.errors import printable

Element = tuple[str, object]
_SCHEMA = "http://arc.liv.ac.uk/repos/darcs/sge/source/dist/util/resources/schemas/qstat/qstat.xsd"


def _lines(element: Element, depth: int) -> Iterator[str]:
    tag, content = element
    indent, end = "  " * depth, f"</{tag.split()[0]}>"
    if isinstance(content, list):
        yield f"{indent}<{tag}>"
        for child in content:
            yield from _lines(child, depth + 1)
        yield indent + end
    elif content is not None:
        yield f"{indent}<{tag}>{escape(printable(str(content)))}{end}"


def print_document(call: Call, root: Element) -> None:
    call.print("<?xml version='1.0'?>", *_lines(root, 0))


def print_info(call: Call, children: Sequence[Element], root: str = "job_info") -> None:
    print_document(call, (f'{root}  xmlns:xsd="{_SCHEMA}"', list(children)))
