"""Decides whether PBS's or Grid Engine's version is meant of a command that both have."""

import re
from collections.abc import Mapping

from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import OptionTable, ParsedOptions
from scheduling.dialects.pbs.resources import RESOURCES as PBS_RESOURCES
from scheduling.dialects.sge.resources import RESOURCES as SGE_RESOURCES

_ONLY_PBS = PBS_RESOURCES.keys() - SGE_RESOURCES.keys() - {"mem", "ngpus", "vmem", "cput"}
_ONLY_SGE = SGE_RESOURCES.keys() - PBS_RESOURCES.keys() - {"gpus"}


def user_flavour(call: Call) -> str:
    """Return the user's default system, `pbs` or `sge`: FAIRWAY_FLAVOUR, or else the site's."""
    flavour = call.environment.get("FAIRWAY_FLAVOUR", "").strip().lower()
    flavour = flavour or call.config.site.flavour
    if flavour not in ("pbs", "sge"):
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"FAIRWAY_FLAVOUR is {flavour}; it must be pbs or sge"
        )
    return flavour


def is_sge_word(word: str, sge_table: OptionTable) -> bool:
    """Return whether the word is one of Grid Engine's long options with one dash, as -cwd is."""
    return len(word) > 2 and word[1] != "-" and word in sge_table.by_name


def choose_system(call: Call, tables: Mapping[str, OptionTable]) -> str:
    """Return the system that alone has one of the options given, or else the user's flavour."""
    parsed: dict[str, ParsedOptions] = {}
    errors: dict[str, RequestError] = {}
    for system, table in tables.items():
        try:
            parsed[system] = table.scan(call.arguments, anywhere=call.name != "qsub")
        except RequestError as error:
            errors[system] = error

    # getopt would read some of Grid Engine's words as several letters: -notify as -n -o tify.
    if "sge" in parsed:
        used = [given.name for given in parsed["sge"].given]
    else:
        used = errors["sge"].message.split()[:1]  # The option whose value was refused.
        if not parsed:
            used += call.arguments
    if any(is_sge_word(word, tables["sge"]) for word in used):
        return "sge"

    # Both have -j, but no value suits both. Any other bad value rules out neither system, so that
    # the user's own system reports it.
    ruled_out = [
        system
        for system, error in errors.items()
        if error.error_code == ErrorCode.OPTION or error.subject == "-j"
    ]
    if len(ruled_out) == 1:
        return next(system for system in tables if system not in ruled_out)

    requests = [given.text for options in parsed.values() for given in options.occurrences("l")]
    resources = set(re.findall(r"(?:^|[ ,:])(\w+)=", " ".join(requests).lower()))
    if bool(resources & _ONLY_PBS) != bool(resources & _ONLY_SGE):
        return "pbs" if resources & _ONLY_PBS else "sge"
    return user_flavour(call)
