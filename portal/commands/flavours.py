"""PBS and Grid Engine both have a qsub, a qstat and more. This decides whose is meant."""

import re
from collections.abc import Mapping

from portal.commands.call import Call
from scheduling.dialects.options import Settings, Table
from scheduling.dialects.pbs.resources import RESOURCES as PBS_RESOURCES
from scheduling.dialects.sge.resources import RESOURCES as SGE_RESOURCES
from scheduling.refusals import Fault, Refusal

_ONLY_PBS = PBS_RESOURCES.keys() - SGE_RESOURCES.keys() - {"mem", "ngpus", "vmem", "cput"}
_ONLY_SGE = SGE_RESOURCES.keys() - PBS_RESOURCES.keys() - {"gpus"}


def of_user(call: Call) -> str:
    flavour = call.environment.get("FAIRWAY_FLAVOUR", "").strip().lower() or call.view.site.flavour
    if flavour not in ("pbs", "sge"):
        raise Refusal(Fault.UNSUPPORTED, f"FAIRWAY_FLAVOUR is {flavour}; it must be pbs or sge")
    return flavour


def choose(call: Call, tables: Mapping[str, Table]) -> str:
    """The system that alone has one of the options given, else the user's flavour."""
    readings: dict[str, Settings] = {}
    understood = {}  # Systems that know every option, but may dislike a value.
    for system, table in tables.items():
        try:
            readings[system] = table.scan(call.arguments, anywhere=call.name != "qsub")
        except Refusal as refusal:
            understood[system] = refusal.fault != Fault.OPTION
            # `-pe` is Grid Engine's, even if what follows is wrong.
            if system == "sge" and len(name := refusal.message.split()[0]) > 2:
                if name in table.by_name:
                    return system
    if "sge" in readings and any(len(g.option.key) > 1 for g in readings["sge"].given):
        if "help" not in readings["sge"] or "-help" in call.arguments:
            return "sge"
    if len(readings) == 1:
        return next(iter(readings))
    if not readings and sum(understood.values()) == 1:
        return max(understood, key=understood.__getitem__)
    requests = " ".join(given.text for found in readings.values() for given in found.each("l"))
    names = set(re.findall(r"(?:^|[ ,:])(\w+)=", requests.lower()))
    if bool(names & _ONLY_PBS) != bool(names & _ONLY_SGE):
        return "pbs" if names & _ONLY_PBS else "sge"
    return of_user(call)
