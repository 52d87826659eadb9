"""The thin client behind qsub, sbatch and the other user commands.

The client sends its command line to the server (portal/commands), which does the work. It is copied
into Fairway's home and onto nodes as `fairway_client`, and run by the system's Python. So it uses
relative imports, the standard library alone, and nothing newer than Python 3.9. Its start-up time
is the cost of every command, so it imports as little as it can.
"""

COMMANDS = (
    *("qsub", "qstat", "qdel", "qhold", "qrls", "qalter"),
    *("qselect", "qsig", "qrerun", "qcat", "qtail", "tracejob", "pbsnodes"),
    *("pbs_rsub", "pbs_rstat", "pbs_rdel", "qrsub", "qrstat", "qrdel", "sshare", "sprio"),
    *("qacct", "qhost", "qmod"),
    *("sbatch", "squeue", "scancel", "sinfo", "sacct", "sacctmgr", "scontrol", "srun"),
    *("salloc", "sstat", "sbcast", "sattach", "qrsh", "qlogin", "qsh", "pbsdsh"),
)
# Commands that users do not type: MPI's launchers, the agent and shell completion run them.
INNER_COMMANDS = ("fairway-rsh", "fairway-stage", "fairway-completion")
SHELLS = ("bash", "zsh", "fish")  # In tcsh, shtab completes no file after an option.
