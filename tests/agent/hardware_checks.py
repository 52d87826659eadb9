"""Steps for the guest, which has two sockets of two cores. Core N has the threads 2N and 2N + 1."""

from tests.support.hardware import divide_card

# Each line is a name, and then what each of the step's tasks sees, in the order of their ranks.
_SHOW = """
cpus='grep Cpus_allowed_list /proc/self/status | cut -f2'
show() { echo $1 $(srun -l $2 sh -c "$3" | sort | cut -d' ' -f2); }
"""


def jobs_get_whole_cores_and_tasks_are_bound_within_them(guest):
    sh = guest.sh
    assert sh("sinfo -h -o '%c %z'") == "4 2:2:2\n"
    script = f"#!/bin/sh\n{_SHOW}eval $cpus >> cores\n{sh.barrier}"
    jobs = [sh.submit(f"sbatch {size}", script) for size in ("", "-c 2", "")]
    guest.until(
        lambda: (sh.directory / "cores").exists() and len(sh.read("cores").split()) == 3,
        "three jobs",
    )
    assert sorted(sh.read("cores").split()) == ["0-1", "2-3", "4-7"]
    sh(f"scancel {' '.join(map(str, jobs))}")
    script = f"""#!/bin/sh{_SHOW}
        show default "" "$cpus"
        show sockets "-n2 --cpu-bind=sockets" "$cpus"
        show hint "-n2 -c2 --hint=nomultithread" "$cpus"
        show closest --gpu-bind=closest 'echo $CUDA_VISIBLE_DEVICES'
        """
    job = guest.result(sh.submit("sbatch -o out -e err -n4 -G2", script))
    assert sh.read("out").splitlines() == [
        "default 0-1 4-5 2-3 6-7",
        "sockets 0-3 4-7",
        "hint 0,2 4,6",
        "closest 1 0 1 0",  # The first card is on the second socket.
    ], (job["reason"], sh.read("err"))
    script = f'#!/bin/sh{_SHOW}show threads "" "$cpus"\n'
    job = guest.result(sh.submit("sbatch -o out -e err -n4 --threads-per-core=2 -G1", script))
    assert (sh.read("out"), job["ncpus"]) == ("threads 4 5 6 7\n", 2)


def a_card_and_a_mig_instance_are_different_devices(guest):
    """The second card is divided while the agent runs. Its new files are those of terminals."""
    sh = guest.sh
    program = divide_card(sh.directory / "mig", 1, "GPU-b", {1: "1g.10gb", 2: "1g.10gb"})
    files = "; ".join(f"mknod nvidia-cap{n} c 4 {n}" for n in (10, 11, 20, 21))
    guest.vm(
        f"mkdir /dev/nvidia-caps /usr/local/bin; cp {program} /usr/local/bin"
        f" && cd /dev/nvidia-caps && {files}"
    )
    capabilities = "proc/driver/nvidia/capabilities"
    (sh.directory / "mig" / capabilities).rename(sh.directory / capabilities)
    guest.site.apply('[[nodes]]\nname = "root"\ngpus = 3\n')
    guest.until(lambda: sh("sinfo -h -o %G") == "gpu:a100:1,gpu:1g.10gb:2\n", "the instances")
    opens = "for d in /dev/nvidia? /dev/nvidia-caps/*; do true 2>&- < $d && echo ${d##*/}; done"
    report = f"echo $CUDA_VISIBLE_DEVICES $({opens})"
    sh.write("report", f"{report}\n")
    script = "#!/bin/sh\nsh report; srun -n1 --gres=gpu:1g.10gb:1 sh report\n"
    held = sh.submit("sbatch -o whole --gres=gpu:a100:1", f"#!/bin/sh\nsh report\n{sh.barrier}")
    job = guest.result(sh.submit("sbatch -o parts -e err --gres=gpu:1g.10gb:2", script))
    assert sh.read("parts").splitlines() == [
        "MIG-1,MIG-2 nvidia1 nvidia-cap10 nvidia-cap11 nvidia-cap20 nvidia-cap21",
        "MIG-1 nvidia1 nvidia-cap10 nvidia-cap11",
    ], (job["reason"], sh.read("err"))
    assert sh.read("whole") == "GPU-a nvidia0\n"
    sh(f"scancel {held}")
    guest.result(held)
