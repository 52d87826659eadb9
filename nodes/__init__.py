"""Compute nodes: the `Node` model, the agent that runs on each node, and the connections to it.

This app runs processes and knows nothing of queues or dialects.

    agent/      the program on the node, which is what slurmd and slurmstepd are to Slurm
    ssh/        connecting to a node, installing the agent, and copying files over SFTP
    control/    the scheduler's persistent links, and one-off checks and queries of nodes
    user_io/    the web server's access to users' files through a node
"""
