"""Telling Open MPI, and MPICH with its kin, of a job's nodes and of the way to reach them.

Left alone, each would find PBS's, Grid Engine's or Slurm's variables and try to speak to a daemon
that is not there. So each is pinned to a plain host file and to `fairway-rsh` in place of ssh.
"""

from scheduling.dialects.base import Run, Setting
from scheduling.dialects.spec import JobSpec

_PINS = {
    "OMPI_MCA_plm": "rsh",
    "OMPI_MCA_ras": "^slurm,tm,gridengine",
    "OMPI_MCA_ess": "^slurm,tm",
    "OMPI_MCA_plm_rsh_disable_qrsh": "1",
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    "OMPI_MCA_orte_keep_fqdn_hostnames": "1",
    "HYDRA_LAUNCHER": "rsh",
    "HYDRA_RMK": "user",
    # fairway-rsh brings the variables, and leaves alone those that are the node's own.
    "HYDRA_ENV": "none",
}
# With cores to spare, a user may start more ranks or threads than there are lines in the host file.
_UNBOUND = {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OMPI_MCA_hwloc_base_binding_policy": "none"}
# In $TMPDIR/machines or PBS_NODEFILE, Open MPI would take a node named once for all of its cores.
_LINE_FOR_LINE = {"OMPI_MCA_orte_set_default_slots": "1"}
_PLACES = {
    "OMPI_MCA_orte_default_hostfile": ("jobdir", "/hosts.openmpi"),
    "OMPI_MCA_plm_rsh_agent": ("bin", "/fairway-rsh"),
    "HYDRA_HOST_FILE": ("jobdir", "/hosts.hydra"),
    "HYDRA_LAUNCHER_EXEC": ("bin", "/fairway-rsh"),
}
VARIABLES = frozenset({*_PINS, *_UNBOUND, *_LINE_FOR_LINE, *_PLACES})


def ranks_by_node(spec: JobSpec, run: Run) -> dict[str, int]:
    """One for each PBS chunk (or its `mpiprocs`), Grid Engine slot or Slurm task."""
    each = [1 if chunk.mpiprocs is None else chunk.mpiprocs for chunk in spec.chunks]
    return {
        share.node: sum(ranks * count for ranks, count in zip(each, share.chunks, strict=True))
        for share in run.shares
    }


def describe(spec: JobSpec, run: Run, setting: Setting) -> None:
    ranks = ranks_by_node(spec, run)
    setting.variables.update(_PINS)
    if any(share.ncpus > ranks[share.node] for share in run.shares):
        setting.variables.update(_UNBOUND)
    if 1 in ranks.values():
        setting.variables.update(_LINE_FOR_LINE)
    setting.places.update(_PLACES)
    hosts = [(node, count) for node, count in ranks.items() if count]
    setting.files["jobdir/hosts.openmpi"] = "".join(f"{node} slots={n}\n" for node, n in hosts)
    setting.files["jobdir/hosts.hydra"] = "".join(f"{node}:{n}\n" for node, n in hosts)
