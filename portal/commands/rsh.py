"""fairway-rsh runs a command on another node of the job. MPI launchers use it in place of ssh."""

from portal.commands.common import in_job
from portal.commands.common.call import Call
from portal.commands.slurm import srun
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, OptionTable

OPTIONS = OptionTable(
    "fairway-rsh [options] node command",
    Option("-n", help="The command does not read standard input."),
    Option("-x -q -T -a -A -k -K -4 -6", help="Accepted, as by ssh."),
    Option("-l", "USER", "Accepted; the command runs as you."),
    Option("-o", "OPTION", "Accepted, as by ssh."),
)


def run(call: Call) -> int:
    """Run the remote command. A call with `resume` only asks whether that attempt is still open."""
    if call.resume:
        return 0 if in_job.is_attempt_open(call.resume) else 3
    # If a script sets MPICH or Intel MPI to use Slurm, they pass this program srun's options.
    if "--nodelist" in call.arguments[:8] and call.arguments[0].startswith("-"):
        call.environment.pop("SLURM_CPU_BIND", None)
        call.arguments = ["--mpi=none", "--overcommit", "--whole", "--export=ALL", *call.arguments]
        return srun.run(call)
    before_host = OPTIONS.scan(call.arguments)
    after_host = OPTIONS.scan(before_host.operands[1:])  # rsh and ssh take options here too.
    if not after_host.operands:
        raise RequestError(ErrorCode.OPTION, "give a node of this job, and a command")
    stdin = "n" not in before_host and "n" not in after_host
    return in_job.remote_shell(call, before_host.operands[0], after_host.operands, stdin=stdin)
