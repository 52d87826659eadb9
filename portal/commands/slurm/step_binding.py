"""Works out how one program of a step is bound. portal/client/steps/binding.py then binds it."""

from typing import Any

from scheduling.core.jobspec import JobSpec
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.slurm.step_parsers import Binding, Distribution


def cpu_binding(options: ParsedOptions, spec: JobSpec) -> dict[str, Any]:
    """Return --cpu-bind, with what the options about sockets and threads, and --hint, add to it."""
    sockets, cores, threads = options.get("extra-node-info", (0, 0, 0))
    threads = options.get("threads-per-core", threads)
    is_hinted = not (threads or options.has_any("ntasks-per-core", "extra-node-info"))
    hint = options.get("hint", "") if is_hinted else ""
    if hint not in ("", "multithread"):
        threads = 1
    binding: Binding = options.get("cpu-bind", Binding())
    if not binding.kind:
        cores = options.get("cores-per-socket", cores) or spec.cores_per_socket
        sockets = options.get("sockets-per-node", sockets) or spec.sockets_per_node
        levels = {
            "threads": threads,
            "cores": cores or "ntasks-per-core" in options,
            "sockets": sockets or "ntasks-per-socket" in options,
        }
        binding = binding._replace(kind=next((name for name in levels if levels[name]), ""))
    default = Distribution(sockets="block" if hint == "compute_bound" else "cyclic")
    order = options.get("distribution", default).sockets
    return binding._asdict() | {"socket_order": order, "threads_per_core": threads}


def gpu_binding(options: ParsedOptions) -> dict[str, Any]:
    binding: Binding = options.get("gpu-bind", Binding())
    if "g" in options.get("accel-bind", "") and not binding.kind:
        binding = binding._replace(kind="closest")
    if "ntasks-per-gpu" in options and not binding.kind:
        binding = binding._replace(kind="single", values=(options["ntasks-per-gpu"],))
    return binding._asdict()
