"""A step's CPUs and GPUs on this node: having the shepherd confine it, and each task's share."""

from __future__ import annotations

import os

from . import binding

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..keeper import Keeper
    from ..session import Note


class NodeResources:
    """What the step has on this node. Making one confines the step, or raises `BindingError`."""

    def __init__(self, keeper: Keeper, request: Note, node_environment: dict[str, str]) -> None:
        self._request = request
        part = request["part"]
        answer = keeper.ask_shepherd(
            type="confine",
            number=request["number"],
            cores=part["cores"] if request["has_own_cores"] else None,
            gpus=part["gpus"] if request["has_own_gpus"] else None,
            mem_bytes=part["mem_bytes"],
        )
        if "problem" in answer:
            raise binding.BindingError(answer["problem"])
        slots = answer.get("slots") or [[cpu] for cpu in sorted(os.sched_getaffinity(0))]
        self._binder = binding.CpuBinder(request, slots, request["node_cores"])
        self._gpu_numbers = _items(node_environment.get("FAIRWAY_JOB_GPU_NUMBERS", ""))
        self._gpus = part["gpus"] if request["has_own_gpus"] else [*range(len(self._gpu_numbers))]
        self._gpu_binder = binding.GpuBinder(self._gpus, answer.get("gpu_numa_nodes", []))
        # CUDA's name for each of the job's GPUs. It changes if the step cannot open them all.
        self._cuda_names = answer.get("cuda_names") or _items(
            node_environment.get("CUDA_VISIBLE_DEVICES", "")
        )
        self._callers_gpus = _callers_choice(request, node_environment)

    def share_of(self, local_id: int, program: Note) -> tuple[set[int] | None, dict[str, str]]:
        """Return the CPUs to bind a task to, if any, and the variables that describe its share."""
        cpu_binding = program["cpu_binding"]
        cpus = self._binder.cpus_of(local_id, cpu_binding)
        variables = {}
        if cpus or cpu_binding["kind"]:
            verbosity = "verbose" if cpu_binding["is_verbose"] else "quiet"
            kind, mask = ("mask_cpu:", binding.mask(cpus)) if cpus else ("none", "")
            variables = {
                "SLURM_CPU_BIND": f"{verbosity},{kind}{mask}",
                "SLURM_CPU_BIND_VERBOSE": verbosity,
                "SLURM_CPU_BIND_TYPE": kind,
                "SLURM_CPU_BIND_LIST": mask,
            }
        if self._gpus:
            variables["SLURM_STEP_GPUS"] = ",".join(self._gpu_numbers[gpu] for gpu in self._gpus)
        if self._gpu_numbers:
            granted = self._request["part"]["tasks"][local_id]["gpus"]
            own = granted if program["asks_for_gpus"] else self._gpus
            near = cpus or self._binder.allowed
            gpus = self._gpu_binder.gpus_of(local_id, own, program["gpu_binding"], near)
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self._cuda_names[gpu] for gpu in gpus)
            variables["SLURM_GPUS_ON_NODE"] = str(len(self._gpus))
        if self._callers_gpus is not None and not program["gpu_binding"]["kind"]:
            variables["CUDA_VISIBLE_DEVICES"] = self._callers_gpus
        return cpus, variables


def _items(text: str) -> list[str]:
    return text.split(",") if text else []


def _callers_choice(request: Note, node_environment: dict[str, str]) -> str | None:
    """Return the script's own CUDA_VISIBLE_DEVICES, if it means the same cards in this step."""
    caller: dict[str, str] = request["environment"]
    is_here = caller.get("FAIRWAY_JOB_DIR") == node_environment["FAIRWAY_JOB_DIR"]
    if not is_here or request["has_own_gpus"] or "SLURM_STEP_ID" in caller:
        return None
    return caller.get("CUDA_VISIBLE_DEVICES")
