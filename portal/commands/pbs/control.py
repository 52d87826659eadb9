"""PBS's commands that act on jobs: qdel, qhold, qrls, qalter, qsig and qrerun."""

import re

from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.pbs import errors
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import PBS, values
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.dialects.pbs.options import ALTERABLE
from scheduling.lifecycle import control, job_actions


def _holds(text: str) -> str:
    if not re.fullmatch(r"n|[uos]{1,3}", text):
        raise ValueError("expected n, or letters from uos")
    return text.replace("n", "")


def _force(text: str) -> bool:
    """Parse qdel's -W. PBS's `suppress_email=N` is accepted, and does not force."""
    if not re.fullmatch(r"force|suppress_email=-?\d+", text):
        raise ValueError("expected force")
    return text == "force"


def _signal(text: str) -> str:
    return text.lower() if text.lower() in ("suspend", "resume") else values.signal_name(text)


_COMMON = (
    Option("--version", help="Print the version."),
    Option("--help", help="Print this text."),
)
_FORCE = Option("-W", "force", "Do not wait for a node that does not answer.", _force)
_HOLDS = Option("-h", "u|o|s", "The owner's hold (u, the default), or an admin's.", _holds)

QDEL = OptionTable(
    "qdel [-W force] [-x] job ...",
    _FORCE,
    Option("-x", help="Do not mind jobs that have finished. Their history is kept."),
    *_COMMON,
)
QHOLD = OptionTable("qhold [-h u|o|s] job ...", _HOLDS, *_COMMON)
QRLS = OptionTable("qrls [-h u|o|s] job ...", _HOLDS, *_COMMON)
QRERUN = OptionTable("qrerun [-W force] job ...", _FORCE, *_COMMON)
QSIG = OptionTable(
    "qsig [-s signal] job ...",
    Option("-s", "SIGNAL", "A name, a number, `suspend` or `resume`; TERM by default.", _signal),
    *_COMMON,
)
QALTER = OptionTable(
    "qalter options job ...",
    *ALTERABLE,
    Option("-h", "u|o|s|n", "Set these holds; n releases them.", _holds),
    *_COMMON,
)


def _targets(call: Call, options: ParsedOptions) -> Targets:
    if not options.operands:
        raise RequestError(ErrorCode.OPTION, "name a job, such as 12 or 12[3]")
    return Targets(call, errors.report).add_ids(options.operands)


def _report_unless_finished(call: Call, error: RequestError) -> int:
    return 0 if error.error_code == ErrorCode.FINISHED else errors.report(call, error)


def qdel(call: Call) -> int:
    options = call.parse_options(QDEL)
    targets = _targets(call, options)
    if "x" in options:
        targets.report = _report_unless_finished
    force = any(given.value for given in options.occurrences("W"))
    return targets.perform_quietly(control.cancel(force=force))


def qhold(call: Call) -> int:
    options = call.parse_options(QHOLD)
    return _targets(call, options).perform_quietly(control.hold(options.get("h", "u")))


def qrls(call: Call) -> int:
    options = call.parse_options(QRLS)
    targets = _targets(call, options)
    for _ in targets.release(options.get("h", "u")):
        pass
    return targets.status


def qrerun(call: Call) -> int:
    options = call.parse_options(QRERUN)
    return _targets(call, options).perform_quietly(control.requeue(at_once=options.get("W", False)))


def qsig(call: Call) -> int:
    options = call.parse_options(QSIG)
    name = options.get("s", "TERM")
    if name in ("suspend", "resume"):
        action = job_actions.BY_VERB[name].build()
    else:
        action = control.send_signal(name, "all")
    return _targets(call, options).perform_quietly(action)


def qalter(call: Call) -> int:
    options = QALTER.scan(call.arguments, anywhere=True)
    call.handle_help(options, QALTER)
    targets = _targets(call, options)
    changes = ParsedOptions(given for given in options.given if given.option.key != "h")
    if changes.given:
        list(targets.alter(lambda change: PBS.apply(changes, change, call.config.aliases)))
    if "h" in options:
        targets.perform_quietly(control.hold(options["h"]) if options["h"] else control.release())
    return targets.status
