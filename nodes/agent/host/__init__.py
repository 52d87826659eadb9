"""Information about the agent's machine: hardware, load, GPUs, mounts and disk space."""
