"""PBS and Grid Engine both have a qsub, a qstat and more. This decides whose is meant."""

import re
from collections.abc import Mapping

from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import ParsedOptions, Table
from scheduling.dialects.pbs.resources import RESOURCES as PBS_RESOURCES
from scheduling.dialects.sge.resources import RESOURCES as SGE_RESOURCES

_ONLY_PBS = PBS_RESOURCES.keys() - SGE_RESOURCES.keys() - {"mem", "ngpus", "vmem", "cput"}
_ONLY_SGE = SGE_RESOURCES.keys() - PBS_RESOURCES.keys() - {"gpus"}


def user_flavour(call: Call) -> str:
    flavour = (
        call.environment.get("FAIRWAY_FLAVOUR", "").strip().lower() or call.config.site.flavour
    )
    if flavour not in ("pbs", "sge"):
        raise RequestError(
            ErrorCode.UNSUPPORTED, f"FAIRWAY_FLAVOUR is {flavour}; it must be pbs or sge"
        )
    return flavour


def choose_system(call: Call, tables: Mapping[str, Table]) -> str:
    """The system that alone has one of the options given, else the user's flavour."""
    readings: dict[str, ParsedOptions] = {}
    refusals: dict[str, RequestError] = {}
    for system, table in tables.items():
        try:
            readings[system] = table.scan(call.arguments, anywhere=call.name != "qsub")
        except RequestError as refusal:
            refusals[system] = refusal
    # getopt would read some of Grid Engine's words as several letters: -notify as -n -o tify.
    if "sge" in readings:
        used = [given.name for given in readings["sge"].given]
    else:
        used = refusals["sge"].message.split()[:1] + ([] if readings else call.arguments)
    if any(len(word) > 2 and word[1] != "-" and word in tables["sge"].by_name for word in used):
        return "sge"
    # Both have -j, but no value suits both. Any other bad value is the user's own system's to name.
    ruled_out = [
        s for s, r in refusals.items() if r.error_code == ErrorCode.OPTION or r.subject == "-j"
    ]
    if len(ruled_out) == 1:
        return next(system for system in tables if system not in ruled_out)
    requests = " ".join(
        given.text for found in readings.values() for given in found.occurrences("l")
    )
    names = set(re.findall(r"(?:^|[ ,:])(\w+)=", requests.lower()))
    if bool(names & _ONLY_PBS) != bool(names & _ONLY_SGE):
        return "pbs" if names & _ONLY_PBS else "sge"
    return user_flavour(call)
