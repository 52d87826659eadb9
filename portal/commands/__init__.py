"""The server side of qsub, qstat, sbatch, squeue and every other batch command.

The program that a user runs (portal/client) only sends its arguments and environment here, and
prints the response. server.py receives the call, and registry.py finds the command's module in
pbs/, sge/ or slurm/. To add a command, start at registry.py.
"""
