"""qrsh, qlogin and qsh, Grid Engine's commands for interactive jobs."""

from portal.commands.common import in_job, interactive
from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import SGE
from scheduling.dialects.options import Option, OptionTable, ParsedOptions, yes_or_no
from scheduling.dialects.sge.options import ALTERABLE, QSUB
from scheduling.models import Attempt, Job, Task

_BATCH_ONLY = ("o", "e", "i", "j", "r", "tc", "hold_jid_ad", "ckpt", "c")
_OPTIONS = (
    *(option for option in ALTERABLE if option.key not in _BATCH_ONLY),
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
    name: OptionTable(f"{name} [options]{operands}", *_OPTIONS, whole_words=True)
    for name, operands in _OPERANDS.items()
}
_DEFAULT_JOB_NAMES = {"qrsh": "QRLOGIN", "qlogin": "QLOGIN", "qsh": "INTERACTIVE"}


def run(call: Call) -> int:
    call.arguments, xterm_arguments = _split_arguments(call)
    options = call.parse_options(TABLES[call.name], anywhere=False)
    command = options.operands
    verbose = call.name != "qrsh" or "verbose" in options

    def on_start(job: Job, attempt: Attempt) -> dict[str, object]:
        if verbose:
            call.print_error(f"Your interactive job {job.id} has been successfully scheduled.")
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
    job = _submit(call, options, xterm_arguments)
    if verbose:
        call.print_error(f'Your job {job.id} ("{job.name}") has been submitted')
        call.print_error("waiting for interactive job to be scheduled ...")
    return interactive.start_waiting(call, job)


def _split_arguments(call: Call) -> tuple[list[str], list[str]]:
    """Return the command's own arguments, and those after `--` that qsh passes to xterm."""
    words = []
    for word in call.arguments:
        words += word.split("=", 1) if word.startswith("-DISPLAY=") else [word]
    if call.name == "qsh" and "--" in words:
        separator = words.index("--")
        return words[:separator], words[separator + 1 :]
    return words, []


def _submit(call: Call, options: ParsedOptions, xterm_arguments: list[str]) -> Job:
    command = options.operands
    if command and call.name == "qlogin":
        raise RequestError(ErrorCode.OPTION, "qlogin takes no command; use qrsh")
    name = _DEFAULT_JOB_NAMES[call.name]
    if command and command[0].split():
        name = command[0].split()[0]
    # Options of .sge_request that only a batch job can have are skipped.
    accepted = TABLES[call.name].by_name
    defaults = [
        ParsedOptions(given for given in source.given if given.name in accepted)
        for source in call.sge_defaults
    ]
    submission = interactive.read_submission(call, SGE, [*defaults, options], name)
    spec = submission.spec
    spec.immediate = options.get("now", True)
    if "display" in options:
        submission.variables["DISPLAY"] = options["display"]
    spec.x11 = "DISPLAY" not in submission.variables and bool(call.environment.get("DISPLAY"))
    if call.name == "qsh" and not (spec.x11 or "DISPLAY" in submission.variables):
        raise RequestError(
            ErrorCode.UNSUPPORTED, "qsh needs DISPLAY; log in with ssh -X, or use qrsh"
        )

    if command and "noshell" in options:
        program = command[:1]
        arguments = command[1:]
    elif call.name == "qsh" and not command:
        program = ["xterm"]
        arguments = xterm_arguments
    else:
        program = [spec.shell] if spec.shell else []
        arguments = ["-c", " ".join(command)] if command else []
    terminal = options.get("pty", not command and call.name != "qsh" and call.at_terminal)
    return interactive.submit(call, submission, program, arguments, terminal)
