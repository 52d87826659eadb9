"""Reads Grid Engine's .sge_request files of default qsub options: see sge_request(5)."""

from collections.abc import Sequence

from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.units import KB, format_size
from scheduling.dialects import script
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.sge.options import QSUB

MAX_BYTES = 64 * KB  # The client sends one byte more, so that a longer file is noticed.


def read(name: str, text: str) -> ParsedOptions:
    """Parse the text of the request file called `name`. An error names the file and the line."""
    if len(text.encode("utf-8", "surrogateescape")) > MAX_BYTES:
        raise RequestError(ErrorCode.TOO_BIG, f"{name} may be {format_size(MAX_BYTES)} at most")
    if "\0" in text:
        raise RequestError(ErrorCode.SCRIPT, f"{name} is not text in the UTF-8 encoding")
    given = []
    for number, line in enumerate(script.plain_punctuation(text).splitlines(), 1):
        try:
            options = QSUB.scan(script.split_words(line.strip(), number))
            if options.operands:
                raise RequestError(
                    ErrorCode.OPTION, f"'{excerpt(options.operands[0])}' is no option"
                )
        except RequestError as error:
            message = f"{name}, line {number}: {error.message}"
            raise RequestError(ErrorCode.DIRECTIVE, message, error.subject) from None
        given += options.given
    return ParsedOptions(given)


def after_clear(sources: Sequence[ParsedOptions]) -> list[ParsedOptions]:
    """Return the sources of options, weakest first, without the options before the last -clear."""
    for position in reversed(range(len(sources))):
        source = sources[position]
        if "clear" in source:
            last = max(n for n, given in enumerate(source.given) if given.option.key == "clear")
            rest = ParsedOptions(source.given[last + 1 :], source.operands)
            cleared = [ParsedOptions() for _ in sources[:position]]
            return [*cleared, rest, *sources[position + 1 :]]
    return list(sources)
