"""Job steps: what srun does, from reserving a part of its job to the end of the last task.

    srun (reservation.py, launcher.py)
     |-- the step manager (manager.py), one for each job, on its first node
     `-- a step host (host.py) on each of the step's nodes, the parent of the tasks there

The server parses srun's options into a *plan* (portal/commands/slurm/step_plan.py). srun asks the
manager for cores, GPUs and memory, and gets a *grant*: the step's number and its *part* on each
node. It then starts the hosts, relays their streams, carries the MPI exchange between them, and
keeps the manager's *record* of the step up to date. The shepherd stores that record.

All of these run as the job's owner. Start-up is most of the time of a short step, so these modules
import only what every step needs, and `typing` only for the type checker.
"""

# The names of the sessions. By these, the shepherd knows which keepers to confine and to listen to.
MANAGER_SESSION = "steps"
HOST_SESSION = "step{}"
