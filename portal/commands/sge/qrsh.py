"""qrsh, qlogin and qsh."""

import re

from portal.commands.common import in_job, interactive
from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import SGE
from scheduling.dialects.options import Option, ParsedOptions, Table, yes_or_no
from scheduling.dialects.sge.options import ALTERABLE, QSUB
from scheduling.models import Attempt, Job, Task

_FOR_BATCH = ("o", "e", "i", "j", "r", "tc", "hold_jid_ad", "ckpt", "c")
_OPTIONS = (
    *(option for option in ALTERABLE if option.key not in _FOR_BATCH),
    *(QSUB.by_name[name] for name in ("-v", "-V", "-clear")),
    Option("-now", "y|n", "Start at once or not at all (y).", yes_or_no, sets="immediate"),
    Option("-pty", "y|n", "Give it a terminal; by default, if it has no command.", yes_or_no),
    Option("-DISPLAY -display", "DISPLAY", "Set DISPLAY to that, and forward nothing."),
    Option("-inherit", help="In a job: run the command on the node that comes before it."),
    Option("-nostdin", help="The command does not read standard input."),
    Option("-noshell", help="No shell reads the command."),
    Option("-b", "y|n", "Accepted; the command is always run on the node.", yes_or_no),
    Option("-verbose", help="Say how the job is getting on."),
    Option("--help -help", help="Print this text."),
)  # fmt: skip
_OPERANDS = {
    "qrsh": " [command [arguments]]",
    "qlogin": "",
    "qsh": " [command [arguments] | -- xterm's options]",
}
TABLES = {
    name: Table(f"{name} [options]{operands}", *_OPTIONS, whole_words=True)
    for name, operands in _OPERANDS.items()
}


def run(call: Call) -> int:
    words = [p for w in call.arguments for p in re.split(r"(?<=\A-DISPLAY)=", w, maxsplit=1)]
    cut = words.index("--") if "--" in words and call.name == "qsh" else len(words)
    call.arguments, for_xterm = words[:cut], words[cut + 1 :]
    options = call.parse_options(TABLES[call.name], anywhere=False)
    talks, command = call.name != "qrsh" or "verbose" in options, options.operands

    def on_start(job: Job, attempt: Attempt) -> dict[str, object]:
        call.print_error(
            *[f"Your interactive job {job.id} has been successfully scheduled."] * talks
        )
        return {"stdin": "nostdin" not in options and (call.name != "qsh" or bool(command))}

    def on_end(job: Job, task: Task) -> None:
        if task.cause == "immediate":
            call.print_error(f'Your "{call.name}" request could not be scheduled, try again later.')

    if call.resume:
        return interactive.resume(call, interactive.StageHooks(on_start=on_start, on_end=on_end))
    if "inherit" in options:
        if len(command) < 2:
            raise RequestError(ErrorCode.OPTION, "-inherit needs a node and a command")
        return in_job.remote_shell(call, command[0], command[1:], stdin="nostdin" not in options)
    if command and call.name == "qlogin":
        raise RequestError(ErrorCode.OPTION, "qlogin takes no command; use qrsh")
    name = {"qrsh": "QRLOGIN", "qlogin": "QLOGIN", "qsh": "INTERACTIVE"}[call.name]
    name = (command[0].split() or [name])[0] if command else name
    own = TABLES[call.name].by_name  # Defaults that only a batch job can have are passed over.
    defaults = [ParsedOptions(g for g in each.given if g.name in own) for each in call.sge_defaults]
    submission = interactive.read_submission(call, SGE, [*defaults, options], name)
    spec = submission.spec
    spec.immediate = options.get("now", True)
    if "display" in options:
        submission.variables["DISPLAY"] = options["display"]
    spec.x11 = "DISPLAY" not in submission.variables and bool(call.environment.get("DISPLAY"))
    program, arguments = (
        [spec.shell] if spec.shell else [],
        ["-c", " ".join(command)] * bool(command),
    )
    if command and "noshell" in options:
        program, arguments = command[:1], command[1:]
    if call.name == "qsh":
        if not (spec.x11 or "DISPLAY" in submission.variables):
            raise RequestError(
                ErrorCode.UNSUPPORTED, "qsh needs DISPLAY; log in with ssh -X, or use qrsh"
            )
        program, arguments = (program, arguments) if command else (["xterm"], for_xterm)
    terminal = options.get("pty", not command and call.name != "qsh" and call.at_terminal)
    job = interactive.submit(call, submission, program, arguments, terminal)
    if talks:
        call.print_error(f'Your job {job.id} ("{job.name}") has been submitted')
        call.print_error("waiting for interactive job to be scheduled ...")
    return interactive.start_waiting(call, job)
