"""Configures Open MPI, MPICH and Intel MPI with a job's nodes and the way to reach them.

By default each would find PBS's, Grid Engine's or Slurm's variables and try to contact a daemon
that is not there. So each is made to use a plain host file, and `fairway-rsh` in place of ssh. Open
MPI 4's launcher reads `OMPI_MCA_*`, and Open MPI 5's reads `PRTE_MCA_*`. Intel MPI reads MPICH's
`HYDRA_*` where it has no `I_MPI_*`.
"""

from collections.abc import Collection
from operator import mul

from scheduling.core.jobspec import JobSpec
from scheduling.dialects.base import JobEnvironment, RunContext

_LAUNCHER_VARIABLES = {
    "OMPI_MCA_plm": "rsh",
    "OMPI_MCA_ras": "^slurm,tm,gridengine",
    "OMPI_MCA_ess": "^slurm,tm",
    "OMPI_MCA_plm_rsh_disable_qrsh": "1",
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
    "PRTE_MCA_plm": "ssh",
    "PRTE_MCA_ras": "^slurm,pbs,gridengine",
    "PRTE_MCA_ess": "^slurm",
    "PRTE_MCA_plm_ssh_disable_qrsh": "1",
    "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    "PRTE_MCA_prte_keep_fqdn_hostnames": "1",
    "I_MPI_HYDRA_BOOTSTRAP": "rsh",
    "HYDRA_LAUNCHER": "rsh",
    "HYDRA_RMK": "user",
    # fairway-rsh passes the environment on itself, and keeps the variables that differ by node.
    "HYDRA_ENV": "none",
}
# Open MPI binds ranks within the cpuset. Without a cpuset, it would bind to other jobs' cores.
UNBOUND = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# A job with more cores than ranks may start more ranks or threads than the host file has slots.
_OVERSUBSCRIBE = {
    **UNBOUND,
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
}
# In $TMPDIR/machines or PBS_NODEFILE, Open MPI would take a node named once for all of its cores.
_ONE_SLOT_PER_LINE = {
    "OMPI_MCA_orte_set_default_slots": "1",
    "PRTE_MCA_prte_set_default_slots": "1",
}
# A launcher forks the ranks of its own host, which would be outside the job if the launcher is.
_NO_FORK = {"HYDRA_LAUNCHER_AUTOFORK": "0", "I_MPI_HYDRA_BOOTSTRAP_AUTOFORK": "0"}
_LAUNCHER_PATHS = {
    "OMPI_MCA_orte_default_hostfile": ("jobdir", "/hosts.openmpi"),
    "OMPI_MCA_plm_rsh_agent": ("bin", "/fairway-rsh"),
    "PRTE_MCA_prte_default_hostfile": ("jobdir", "/hosts.openmpi"),
    "PRTE_MCA_plm_ssh_agent": ("bin", "/fairway-rsh"),
    "I_MPI_HYDRA_BOOTSTRAP_EXEC": ("bin", "/fairway-rsh"),
    "HYDRA_HOST_FILE": ("jobdir", "/hosts.hydra"),
    "HYDRA_LAUNCHER_EXEC": ("bin", "/fairway-rsh"),
}
# Intel MPI has no HYDRA_ENV, and gives every rank the variables of mpiexec. So each starts under a
# program that puts back its node's own: see portal/client/task_environment.py.
_RANK_WRAPPER = {"I_MPI_GTOOL": ("bin", "/fairway-rank:all")}
VARIABLES = frozenset(
    {
        *_LAUNCHER_VARIABLES,
        *_RANK_WRAPPER,
        *_OVERSUBSCRIBE,
        *_ONE_SLOT_PER_LINE,
        *_NO_FORK,
        *_LAUNCHER_PATHS,
    }
)
# Open MPI has no setting that stops the fork, so its own host is listed under an alias.
ALIAS_PREFIX = "in-job-"


def ranks_by_node(spec: JobSpec, run: RunContext) -> dict[str, int]:
    """Count each node's ranks: one per PBS chunk (or `mpiprocs`), slot or Slurm task."""
    per_chunk = [1 if chunk.mpiprocs is None else chunk.mpiprocs for chunk in spec.chunks]
    return {share.node: sum(map(mul, per_chunk, share.chunks)) for share in run.shares}


def add_environment(
    spec: JobSpec, run: RunContext, environment: JobEnvironment, aliased: Collection[str] = ()
) -> None:
    """Add the MPI variables and host files. Open MPI gets an alias for each `aliased` node."""
    ranks = ranks_by_node(spec, run)
    environment.variables.update(_LAUNCHER_VARIABLES)
    if len(ranks) > 1:
        environment.node_variables.update(_RANK_WRAPPER)
    if any(share.ncpus > ranks[share.node] for share in run.shares):
        environment.variables.update(_OVERSUBSCRIBE)
    if any(share.ncpus < ranks[share.node] for share in run.shares):
        environment.variables.update(UNBOUND)  # Open MPI 5 refuses to bind two ranks to one core.
    if 1 in ranks.values():
        environment.variables.update(_ONE_SLOT_PER_LINE)
    environment.node_variables.update(_LAUNCHER_PATHS)
    hosts = [(node, count) for node, count in ranks.items() if count]
    environment.files["jobdir/hosts.openmpi"] = "".join(
        f"{ALIAS_PREFIX if node in aliased else ''}{node} slots={n}\n" for node, n in hosts
    )
    environment.files["jobdir/hosts.hydra"] = "".join(f"{node}:{n}\n" for node, n in hosts)


def add_environment_outside_job(
    spec: JobSpec, run: RunContext, environment: JobEnvironment, local_nodes: Collection[str]
) -> None:
    """Add the MPI environment for a launcher that runs outside the job, as under salloc.

    `local_nodes` are the job's nodes that are the same machine as the launcher's host.
    """
    add_environment(spec, run, environment, aliased=local_nodes)
    environment.variables.update(_NO_FORK | UNBOUND)
    environment.node_variables.update(_RANK_WRAPPER)
