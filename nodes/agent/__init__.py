"""The agent: the program that runs on every node.

It is shipped as a zip archive under another package name, so it uses relative imports, the standard
library alone, and nothing newer than Python 3.9. docs/agent-protocol.md describes it.

    protocol.py     the messages, among them the launch request
    daemon/         the long-lived process, like slurmd
    job/            the shepherd, one process for each attempt, like slurmstepd; usage figures
    launch/         from fork to exec: environment, limits, output files, prolog and epilog
    confinement/    cgroups
    checkpoints/    checkpoints by signal or by CRIU
    state/          the spool on the node's disk
    tunnel/         the transport for commands and interactive sessions
    ssh_access/     letting users log in only where they have a job, and inside it
    file_ops/       file operations for the portal
    host/           hardware, load, mounts and disk space
"""
