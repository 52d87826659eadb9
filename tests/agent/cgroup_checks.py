"""Checks that every cgroup backend must pass, as a program that needs only Python 3.9.

    python3 cgroup_checks.py ARCHIVE KIND [--in-scope] CHECK ...

It acts as the shepherd, so it cannot run inside pytest. It is also run in the guest machine.
"""

import ctypes
import errno
import os
import select
import signal
import stat
import subprocess
import sys
import tempfile
import time

MB = 1 << 20
CPU = max(os.sched_getaffinity(0))
BURN = "import time\nwhile time.process_time() < {}: pass"


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


def state_of(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def shell(cgroup, script):
    """Start a shell in the job's cgroup, or outside it if `cgroup` is None."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(["sh", "-c", script], preexec_fn=cgroup and cgroup.enter, **streams)


def python(cgroup, code):
    return shell(cgroup, f"{sys.executable} -IS -c '{code}'; exit 0")


def processes_enter_at_any_time_and_none_escapes(cgroup_backend, cgroup):
    cgroup.create([CPU], 200 * MB)
    assert cgroup.pids() == []
    orphan = int(shell(cgroup, "setsid sleep 999 > /dev/null & echo $!").communicate()[0])
    assert cgroup.pids() == [orphan]
    forker = shell(cgroup, "echo; while :; do sleep 999 & sleep .01; done")
    forker.stdout.readline()
    seen = until(lambda: len(pids := cgroup.pids()) > 6 and pids)
    assert {orphan, forker.pid} <= set(seen)
    cgroup.kill()
    until(lambda: {state_of(pid) for pid in seen} == {"Z"})
    assert (forker.wait(), cgroup.pids()) == (-signal.SIGKILL, [])
    assert shell(cgroup, "echo again").communicate()[0] == "again\n"


def what_a_prolog_does_is_not_the_jobs(cgroup_backend, cgroup):
    cgroup.create([CPU], 200 * MB)
    python(None, BURN.format(1)).wait()
    helper = int(shell(None, "sleep 999 > /dev/null & echo $!").communicate()[0])
    try:
        assert cgroup.pids() == []
        job = shell(cgroup, "read line")
        assert cgroup.pids() == [job.pid]
        cgroup.kill()
        job.wait()
        assert state_of(helper) != "Z"
        assert 0 <= cgroup.cpu_seconds() < 1
    finally:
        os.kill(helper, signal.SIGKILL)


def processes_may_enter_in_any_order(cgroup_backend, cgroup):
    cgroup.create([CPU], 200 * MB)
    wait, go = os.pipe()
    if (elder := os.fork()) == 0:
        try:
            os.read(wait, 1)
            cgroup.enter()
            time.sleep(999)
        finally:
            os._exit(1)
    younger = shell(cgroup, "read line")
    assert cgroup.pids() == [younger.pid]
    os.write(go, b".")
    until(lambda: set(cgroup.pids()) == {elder, younger.pid})


def use_is_measured(cgroup_backend, cgroup):
    cgroup.create([CPU], 200 * MB)
    job = python(cgroup, f'x = b"x" * {40 * MB}\n{BURN.format(0.5)}\nprint(flush=True); input()')
    job.stdout.readline()
    assert 40 * MB < cgroup.resident_bytes() < cgroup.virtual_bytes()
    job.communicate("\n")
    assert cgroup.cpu_seconds() > 0.45 and cgroup.resident_bytes() < 40 * MB
    assert 40 * MB < (cgroup.peak_ceiling_bytes() or 200 * MB) <= 200 * MB
    assert not cgroup.over_memory()


def suspending_stops_every_process(cgroup_backend, cgroup):
    cgroup.create([CPU], 200 * MB)
    shell(cgroup, "sleep 999 & echo; wait").stdout.readline()
    cgroup.suspend()
    until(lambda: [state_of(pid) for pid in cgroup.pids()] == ["T", "T"])
    cgroup.resume()
    until(lambda: [state_of(pid) for pid in cgroup.pids()] == ["S", "S"])
    cgroup.suspend()
    cgroup.kill()
    assert cgroup.pids() == []


def processes_are_limited(cgroup_backend, cgroup):
    cgroup.create([CPU], 200 * MB)
    cgroup.limit_processes(5)
    assert not cgroup.reached_process_limit()
    forks = "for n in 1 2 3 4 5 6 7 8; do sleep 999 > /dev/null & done"
    shell(cgroup, f"exec 2> /dev/null; {forks}").communicate()
    is_watched = cgroup_backend.kind == "none"
    assert (len(cgroup.pids()), cgroup.over_process_limit()) == (
        (8, True) if is_watched else (4, False)
    )
    assert cgroup.reached_process_limit()


def a_frozen_job_cannot_continue_itself(cgroup_backend, cgroup):
    cgroup.create([CPU], 200 * MB)
    job = shell(cgroup, "read line; echo $line")
    cgroup.freeze()
    job.stdin.write("continued\n")
    job.stdin.flush()
    os.kill(job.pid, signal.SIGCONT)
    assert not select.select([job.stdout], [], [], 0.3)[0]
    cgroup.resume()
    assert job.stdout.readline() == "continued\n"


def a_job_has_its_cpus(cgroup_backend, cgroup):
    cgroup.create([CPU], 200 * MB)
    show = "print(*os.sched_getaffinity(0))"
    job = python(cgroup, f"import os; {show}; os.sched_setaffinity(0, range(1024)); {show}")
    given, widened = job.communicate()[0].splitlines()
    assert given == str(CPU)
    assert widened == given or cgroup_backend.kind == "none"


def too_much_memory_is_seen_whatever_the_exit_status(cgroup_backend, cgroup):
    cgroup.create([CPU], 30 * MB)
    job = python(cgroup, f'x = b"x" * {90 * MB}; print("got it", flush=True); input()')
    assert job.stdout.readline() == ("got it\n" if cgroup_backend.kind == "none" else "")
    assert cgroup.over_memory()


def step_host(job, name, code, cpus=(), mem_bytes=0, denied=()):
    """Start a program in a step, which is narrowed once the program is in it, as a host's is."""
    step = job.create_step(name, bool(denied))
    host = python(step, f"import os; print(flush=True); input()\n{code}")
    host.stdout.readline()
    step.restrict(host.pid, list(cpus), mem_bytes, denied)
    host.stdin.write("\n")
    host.stdin.flush()
    return step, host


def a_step_that_passes_its_memory_is_killed_alone(cgroup_backend, cgroup):
    cgroup.create([CPU], 300 * MB)
    script = shell(cgroup, "read line")
    take = 'x = b"x" * {}; print("got it", flush=True); input()'.format
    modest, modest_host = step_host(cgroup, "step0", take(20 * MB), mem_bytes=60 * MB)
    assert modest_host.stdout.readline() == "got it\n"
    greedy, greedy_host = step_host(cgroup, "step1", take(120 * MB), mem_bytes=60 * MB)
    assert greedy_host.stdout.readline() == ("got it\n" if cgroup_backend.kind == "none" else "")
    assert [each.over_memory() for each in (greedy, modest, cgroup)] == [True, False, False]
    assert greedy.kill()
    greedy_host.wait()
    greedy.remove()
    until(lambda: set(cgroup.pids()) == {script.pid, *modest.pids()})
    assert len(modest.pids()) == 2
    assert 20 * MB < modest.resident_bytes() <= cgroup.resident_bytes()


def a_step_is_counted_suspended_and_killed_with_its_job(cgroup_backend, cgroup):
    cgroup.create(sorted(os.sched_getaffinity(0)), 200 * MB)
    step = cgroup.create_step("step0", False)
    host = shell(step, f"echo; read line; {sys.executable} -IS -c '{BURN.format(0.5)}'; nproc; cat")
    host.stdout.readline()
    step.restrict(host.pid, [CPU], 0, ())
    print(file=host.stdin, flush=True)
    assert host.stdout.readline() == "1\n"
    assert cgroup.cpu_seconds() > 0.45
    cgroup.suspend()
    until(lambda: {state_of(pid) for pid in step.pids()} == {"T"})
    cgroup.kill()
    assert (host.wait(), step.pids()) == (-signal.SIGKILL, [])


def a_step_is_denied_its_own_devices_and_its_jobs(cgroup_backend, cgroup):
    names = ("zero", "full", "urandom")
    opens = "; ".join(f'print(os.system("head -c 1 /dev/{name} 2>&- >null"))' for name in names)
    for of_job, expected in (([], "0 256 0"), (["/dev/zero"], "256 256 0")):
        cgroup.create([CPU], 200 * MB, of_job)
        _, host = step_host(cgroup, "step0", opens, denied=["/dev/full"])
        assert host.stdout.read().split() == expected.split()
        assert shell(cgroup, "head -c 1 /dev/full").communicate()[0] == "\0"
        cgroup.kill()
        cgroup.remove()


def a_denied_device_cannot_be_opened_or_made_under_any_name(cgroup_backend, cgroup):
    from fairway_agent.host import gpus

    zero, full, urandom = (os.stat(f"/dev/{name}").st_rdev for name in ("zero", "full", "urandom"))
    for name, device in (("a", zero), ("b", full), ("c", urandom)):
        os.mknod(name, stat.S_IFCHR | 0o666, device)
    assert cgroup_backend.denies_devices
    cgroup.create([CPU], 200 * MB, ["a", "b", f"{os.getcwd()}/dev/nvidia7"])

    def outcome(action, *arguments):
        if (pid := os.fork()) == 0:
            try:
                cgroup.enter()
                action(*arguments)
            except OSError as error:
                os._exit(error.errno)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    for flags in (os.O_RDONLY, os.O_WRONLY):
        for path in ("a", "b", "/dev/zero", "/dev/full"):
            assert outcome(os.open, path, flags) == errno.EPERM, path
        assert outcome(os.open, "/dev/urandom", flags) == outcome(os.open, os.devnull, flags) == 0
    assert outcome(os.mknod, "d", stat.S_IFCHR, full) == errno.EPERM
    assert outcome(os.mknod, "e", stat.S_IFCHR, os.makedev(gpus.MAJOR, 7)) == errno.EPERM
    assert outcome(os.mknod, "f", stat.S_IFCHR, os.makedev(gpus.MAJOR, 5)) == 0
    assert outcome(os.mknod, "g", stat.S_IFBLK, full) == 0
    os.close(os.open("/dev/full", os.O_RDONLY))  # The shepherd keeps its rights.


def what_is_no_device_cannot_be_denied(cgroup_backend, cgroup):
    errors = []
    for path in (".", "missing"):
        try:
            cgroup.create([CPU], 200 * MB, [path])
        except OSError as error:
            errors.append(error.errno)
        cgroup.remove()
    assert errors == [errno.ENODEV, errno.ENOENT]


def a_successor_kills_and_removes_what_it_did_not_create(cgroup_backend, cgroup):
    from fairway_agent.confinement import cgroupfs

    def directories():
        places = cgroupfs.own_cgroups().values()
        return [
            path for path in (place.find(cgroup.name) for place in places) if os.path.isdir(path)
        ]

    cgroup.create([CPU], 200 * MB, ["/dev/full"])
    job = shell(cgroup, "read line")
    for directory in directories():
        os.mkdir(f"{directory}/made-by-the-job")
    successor = cgroup_backend.job_cgroup(cgroup.name)
    assert successor.pids() == [job.pid]
    successor.kill()
    successor.remove()
    assert (job.wait(), directories()) == (-signal.SIGKILL, [])


def swap_is_not_allowed(cgroup_backend, cgroup):
    from fairway_agent.confinement.cgroupfs import read

    cgroup.create([CPU], 200 * MB)
    if cgroup_backend.kind == "cgroup v2":
        assert read(f"{cgroup.directory}/memory.swap.max") == "0\n"
    elif os.path.exists(both := f"{cgroup.paths['memory']}/memory.memsw.limit_in_bytes"):
        assert int(read(both)) == 200 * MB
    else:
        assert read(f"{cgroup.paths['memory']}/memory.swappiness") == "0\n"


def a_kernel_without_cgroup_kill_freezes_instead(cgroup_backend, cgroup):
    from fairway_agent.confinement import cgroup_v2

    write = cgroup_v2.write
    cgroup_v2.write = lambda path, value: write(path.replace("cgroup.kill", "absent"), value)
    processes_enter_at_any_time_and_none_escapes(cgroup_backend, cgroup)


FOR_ALL = [
    processes_enter_at_any_time_and_none_escapes,
    what_a_prolog_does_is_not_the_jobs,
    processes_may_enter_in_any_order,
    use_is_measured,
    suspending_stops_every_process,
    processes_are_limited,
    a_job_has_its_cpus,
    too_much_memory_is_seen_whatever_the_exit_status,
    a_step_that_passes_its_memory_is_killed_alone,
    a_step_is_counted_suspended_and_killed_with_its_job,
]
FOR_CGROUPS = [
    a_step_is_denied_its_own_devices_and_its_jobs,
    a_denied_device_cannot_be_opened_or_made_under_any_name,
    what_is_no_device_cannot_be_denied,
    a_successor_kills_and_removes_what_it_did_not_create,
    swap_is_not_allowed,
    a_frozen_job_cannot_continue_itself,
]
FOR_V2 = [a_kernel_without_cgroup_kill_freezes_instead]


def main(archive, kind, *names):
    sys.path.insert(0, archive)
    from fairway_agent import confinement
    from fairway_agent.confinement import cgroup_v2, plain

    if names[0] == "--in-scope":
        cgroup_v2.occupy_scope()
        names = names[1:]
    name = f"fairway-check-{os.getpid()}"
    cgroup_backend = plain.Plain() if kind == "none" else confinement.detect_backend(name)
    assert cgroup_backend.kind.startswith(kind), cgroup_backend.kind
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # A subreaper, as the shepherd is.
    for check in names:
        cgroup = cgroup_backend.job_cgroup(name)
        # Not in /tmp, which may be mounted so that no device in it opens.
        with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
            os.chdir(directory)
            try:
                globals()[check](cgroup_backend, cgroup)
            finally:
                cgroup.kill()
                cgroup.remove()
        print(check)


if __name__ == "__main__":
    main(*sys.argv[1:])
