"""fairway-rsh, which MPI's launchers and other tools call in place of ssh."""

from portal.commands.common import in_job
from portal.commands.common.call import Call
from portal.commands.slurm import srun
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, Table

OPTIONS = Table(
    "fairway-rsh [options] node command",
    Option("-n", help="The command does not read standard input."),
    Option("-x -q -T -a -A -k -K -4 -6", help="Accepted, as by ssh."),
    Option("-l", "USER", "Accepted; the command runs as you."),
    Option("-o", "OPTION", "Accepted, as by ssh."),
)


def run(call: Call) -> int:
    """With `resume`, a client asks whether an attempt is still open."""
    if call.resume:
        return 0 if in_job.is_attempt_open(call.resume) else 3
    # A script may tell MPICH or Intel MPI to use Slurm. They then pass this program srun's options.
    if "--nodelist" in call.arguments[:8] and call.arguments[0].startswith("-"):
        call.arguments = ["--mpi=none", "--overlap", *call.arguments]
        return srun.run(call)
    before = OPTIONS.scan(call.arguments)
    after = OPTIONS.scan(before.operands[1:])  # Both rsh and ssh take options after the host too.
    if not after.operands:
        raise RequestError(ErrorCode.OPTION, "give a node of this job, and a command")
    stdin = "n" not in before and "n" not in after
    return in_job.remote_shell(call, before.operands[0], after.operands, stdin=stdin)
