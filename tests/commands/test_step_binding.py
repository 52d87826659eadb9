"""The CPUs and GPUs to which srun's options bind tasks, on a stand-in for the kernel's files."""

import pytest

from portal.client.steps import binding
from portal.commands.slurm import srun_options, step_binding
from scheduling.core.jobspec import JobSpec
from tests.support.hardware import add_cpus


@pytest.fixture
def bind(tmp_path, monkeypatch):
    """Bind a step on 2 sockets of 2 NUMA nodes of 2 cores. Core N is the CPUs 2N and 2N + 1."""
    slots = [list(core.cpus) for core in add_cpus(tmp_path, numa_per_socket=2, adjacent=True)]
    monkeypatch.setattr(binding, "SYSFS", f"{tmp_path}/sys/devices/system")

    def bind(words, gpu_numa_nodes=(), job_cores=8):
        [options] = srun_options.parse([*words.split(), "true"])
        size, gpus = options.get("cpus-per-task", 1), list(range(len(gpu_numa_nodes)))
        tasks = [
            {
                "group": 0,
                "cores": [(n * size + k) % job_cores for k in range(size)],
                "gpus": [n] if "gpus-per-task" in options else gpus,
            }
            for n in range(options["ntasks"])
        ]
        request = {
            "part": {"tasks": tasks, "cores": sorted({c for t in tasks for c in t["cores"]})},
            "has_own_cores": "cpus-per-task" in options,
            "settings": {"has_terminal": False},
        }
        binder = binding.CpuBinder(request, slots[:job_cores], job_cores)
        wanted = step_binding.cpu_binding(options, JobSpec("slurm"))
        cpus = [binder.cpus_of(n, wanted) for n in range(len(tasks))]
        if not gpus:
            return " ".join("".join(f"{n:x}" for n in sorted(own or ())) or "-" for own in cpus)
        gpu_binder, wanted = (
            binding.GpuBinder(gpus, gpu_numa_nodes),
            step_binding.gpu_binding(options),
        )
        return [
            gpu_binder.gpus_of(n, task["gpus"], wanted, cpus[n] or binder.allowed)
            for n, task in enumerate(tasks)
        ]

    return bind


@pytest.mark.parametrize(
    ("options", "cpus"),
    [
        ("-n2", "- -"),
        ("-n4 -c2", "0123 89ab 4567 cdef"),
        ("-n4 -c2 -m block:block", "0123 4567 89ab cdef"),
        ("-n4 -c2 -m block:fcyclic", "0189 23ab 45cd 67ef"),
        ("-n4 -c2 --cpu-bind=none", "- - - -"),
        ("-n2 --cpu-bind=cores", "01 23"),
        ("-n2 --cpu-bind=threads", "0 2"),
        ("-n3 --cpu-bind=sockets", "01234567 89abcdef 01234567"),
        ("-n4 --cpu-bind=ldoms", "0123 4567 89ab cdef"),
        ("-n3 --cpu-bind=rank", "0 2 4"),
        ("-n2 --cpu-bind=rank_ldom", "0123 4567"),
        ("-n3 --cpu-bind=map_cpu:9,3", "9 3 9"),
        ("-n2 --cpu-bind=mask_cpu:0x3,0xf0", "01 4567"),
        ("-n2 --cpu-bind=map_ldom:3,0", "cdef 0123"),
        ("-n1 --cpu-bind=mask_ldom:0x5", "012389ab"),
        ("-n2 -c2 --hint=nomultithread", "02 46"),
        ("-n2 -c2 --hint=multithread", "0123 4567"),
        ("-n4 -c2 --hint=compute_bound", "02 46 8a ce"),
        ("-n4 -c2 --hint=memory_bound", "02 8a 46 ce"),
        ("-n2 --threads-per-core=1 --cpu-bind=sockets", "0246 8ace"),
        ("-n2 --threads-per-core=1 --cpu-bind=none", "- -"),
        ("-n2 -B 2", "01234567 89abcdef"),
        ("-n2 -B 2:4", "01 23"),
        ("-n2 -B 2:4:1", "0 2"),
        ("-n2 --ntasks-per-core=1 --hint=nomultithread", "01 23"),
        ("-n2 --ntasks-per-socket=1", "01234567 89abcdef"),
    ],
)
def test_each_task_gets_its_cpus(bind, options, cpus):
    assert bind(options) == cpus


def test_tasks_that_share_a_core_take_its_threads_in_turn(bind):
    assert bind("-n4 -O --cpu-bind=threads", job_cores=2) == "0 2 1 3"
    assert bind("-n4 -O --cpu-bind=rank", job_cores=2) == "0 2 1 3"
    assert bind("-n4 -O --hint=nomultithread", job_cores=2) == "0 2 0 2"


def test_a_binding_beyond_the_step_is_refused(bind):
    with pytest.raises(binding.BindingError, match=r"allocated CPUs are: 0xf$"):
        bind("-n1 --cpu-bind=map_cpu:4", job_cores=2)
    with pytest.raises(binding.BindingError, match="beyond the step's 2"):
        bind("-n1 --gpu-bind=map_gpu:2", [0, 0])


@pytest.mark.parametrize(
    ("options", "numa_nodes", "gpus"),
    [
        ("-n4 -c2 --gpu-bind=closest", [0, 1, 2, 3], [[0], [2], [1], [3]]),
        ("-n4 -c2 --gpu-bind=closest", [3, 3, 0], [[2], [0, 1], [2], [0, 1]]),
        ("-n2 -c4 --gpu-bind=closest", [-1, -1], [[0, 1], [0, 1]]),
        ("-n4 -c2 --gpu-bind=single:2", [0, 2], [[0], [1], [0], [1]]),
        ("-n4 -c2 --ntasks-per-gpu=2", [-1, -1], [[0], [0], [1], [1]]),
        ("-n2 -c1 --gpu-bind=single:1", [0, 2], [[0], [1]]),
        ("-n2 -c4 --gpu-bind=per_task:2", [2, 0, 2, 0], [[1, 3], [0, 2]]),
        ("-n3 --gpu-bind=mask_gpu:0x3,0x4", [0, 0, 0], [[0, 1], [2], [0, 1]]),
        ("-n2 --gpus-per-task=1 --gpu-bind=none", [0, 0], [[0, 1], [0, 1]]),
        # Each task keeps the cores beside the GPU that it was granted.
        ("-n4 -c2 --gpus-per-task=1 --gpu-bind=closest", [0, 1, 2, 3], [[0], [1], [2], [3]]),
    ],
)
def test_each_task_gets_its_gpus(bind, options, numa_nodes, gpus):
    assert bind(options, numa_nodes) == gpus
