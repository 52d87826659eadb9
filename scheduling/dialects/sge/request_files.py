"""Grid Engine's default request files, which hold options of qsub: see sge_request(5)."""

from collections.abc import Sequence

from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.units import KB, size_text
from scheduling.dialects import script
from scheduling.dialects.options import Settings
from scheduling.dialects.sge.options import QSUB

MAX_BYTES = 64 * KB  # The client reads one byte more.


def read(name: str, text: str) -> Settings:
    """A refusal names the file and the line."""
    if len(text.encode("utf-8", "surrogateescape")) > MAX_BYTES:
        raise RequestError(ErrorCode.TOO_BIG, f"{name} may be {size_text(MAX_BYTES)} at most")
    if "\0" in text:
        raise RequestError(ErrorCode.SCRIPT, f"{name} is not text in the UTF-8 encoding")
    given = []
    for number, line in enumerate(script.plain(text).splitlines(), 1):
        try:
            settings = QSUB.scan(script.words(line.strip(), number))
            if settings.operands:
                raise RequestError(
                    ErrorCode.OPTION, f"'{excerpt(settings.operands[0])}' is no option"
                )
        except RequestError as refusal:
            message = f"{name}, line {number}: {refusal.message}"
            raise RequestError(ErrorCode.DIRECTIVE, message, refusal.subject) from None
        given += settings.given
    return Settings(given)


def after_clear(sources: Sequence[Settings]) -> list[Settings]:
    """The same sources of options, weakest first, less all that comes before the last -clear."""
    for position in reversed(range(len(sources))):
        if "clear" in (source := sources[position]):
            last = max(n for n, given in enumerate(source.given) if given.option.key == "clear")
            rest = Settings(source.given[last + 1 :], source.operands)
            return [*[Settings()] * position, rest, *sources[position + 1 :]]
    return list(sources)
