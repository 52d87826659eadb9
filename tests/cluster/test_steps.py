"""Steps on several hosts: their layout, streams, limits and records, and commands for them."""

import hashlib
import signal

from tests.support.waiting import until

HOG = "python3 -c 'import time; held = b\"x\" * {}_000_000; time.sleep({})'"
WHERE = "sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME' | sort | cut -c4 | xargs | tr -d ' '"


def finish(user, options, lines):
    """Run a script that must succeed, and return the job's id and the lines of its output."""
    job_id = user.submit(f"sbatch {options} -o out -e err", f"#!/bin/bash\n{lines}\n")
    assert user.site.wait(job_id)["state"] == "completed", user.read("err")
    return job_id, user.read("out").splitlines()


def steps(user, job_id, fields):
    return user(f"sacct -nP -j {job_id} -o JobID,{fields}").replace(f"{job_id}.", "").splitlines()


def test_tasks_are_laid_out_as_asked(user):
    user.write("hosts", "n3\nn1  # again\nn3\n")
    layouts = {
        "-n4": "1123",
        "-n5 -m cyclic": "12312",
        "-n5 -m plane=2": "11223",
        "-n4 -N2 -m block,Pack": "1122",
        "-n3 -m arbitrary -w n2,n1,n2": "212",
        "-m arbitrary -w ./hosts": "313",
        "-N2 -n2 -r1": "23",
        "-N2 -n2 -w n3": "13",
        "-O -n7": "1112233",
    }
    lines = [f"srun {options} {WHERE}" for options in layouts]
    lines += [f"SLURM_HOSTFILE=hosts srun {WHERE}", f"SLURM_NTASKS=2 srun {WHERE}"]
    assert finish(user, "-n 6", "\n".join(lines))[1] == [*layouts.values(), "313", "12"]
    assert finish(user, "-n 4 -N 2 -m cyclic", f"srun {WHERE}")[1] == ["1212"]


def test_every_task_gets_the_input_and_lines_stay_whole(user):
    script = """
        srun --ntasks-per-node=1 bash <<'EOF' | sort
echo $SLURMD_NODENAME
EOF
        srun seq 100000 199999 > numbers
        srun python3 -c 'for _ in range(20): print("x" * 70_000)' | sort | uniq -c | cut -c1-9
        head -c 9000000 /dev/urandom > data
        srun sh -c '[ $SLURM_PROCID != 1 ] || until [ -e read ]; do sleep .1; done
                    md5sum; touch read' < data | uniq -c
        echo only | srun -l -i 2 cat
        srun -l -o 3 echo picked
        srun -l -n 2 printf unended | sort"""
    _, printed = finish(user, "-N 2 -n 4", script)
    digest = hashlib.md5((user.directory / "data").read_bytes()).hexdigest()
    assert printed == [
        *("n1", "n2", "     80 x", f"      4 {digest}  -"),
        *("2: only", "3: picked", "0: unended", "1: unended"),
    ]
    assert sorted(user.read("numbers").split()) == sorted([*map(str, range(100000, 200000))] * 4)


def test_a_step_that_passes_its_memory_dies_alone(cluster, user):
    script = f"""
        srun -n1 -w n2 --exact --mem=100M sh -c '{user.barrier.strip()}' & other=$!
        until [ -e reached ]; do sleep .05; done
        srun -n1 -w n2 --exact --mem=100M {HOG.format(400, 60)}; echo $?
        touch open; wait $other; echo $?"""
    job_id, printed = finish(user, "-N 2 -n 4", script)
    assert printed == ["1", "0"]
    assert "srun: error: n2: task 0: Out Of Memory" in user.read("err")
    assert steps(user, job_id, "State,ExitCode")[2:] == ["0|COMPLETED|0:0", "1|OUT_OF_MEMORY|0:125"]
    assert not cluster.leftovers()


def test_a_steps_memory_is_that_of_its_largest_task(user):
    script = f"srun -n2 {HOG.format(200, 1.5)} : -n1 -w n2 {HOG.format(250, 0)}"
    job_id, _ = finish(user, "-N 2 -n 4", script)
    batch, step = [
        row.split("|") for row in steps(user, job_id, "MaxRSS,MaxRSSNode,MaxRSSTask")[1:]
    ]
    assert int(batch[1][:-1]) < 50_000 < 244_000 < int(step[1][:-1]) < 270_000
    assert step[2:] == ["n2", "2"]


def test_running_steps_are_listed_signalled_joined_and_cancelled(cluster, user, shell_on):
    user.write("task", "#!/bin/bash\ntrap 'echo usr2' USR2\necho up\nwhile :; do sleep .1; done\n")
    script = "srun -J first -N2 -n2 ./task >first 2>&1 & srun -J second -n1 -w n2 ./task >second"
    job_id = user.submit("sbatch -N 2 -n 4 -o out", f"#!/bin/bash\n{script}\necho $?; wait\n")
    user.wait_for("first", "up\nup\n"), user.wait_for("second", "up")
    listing = f"squeue -hs -j {job_id} -o '%j %i %N'"
    rows = until(lambda: len(found := user(listing).splitlines()) == 3 and found)
    ids = {name: step_id for name, step_id, _ in map(str.split, rows)}
    assert [row.split()[2] for row in sorted(rows)] == ["n1", "n[1-2]", "n2"]
    assert "Nodes=2 CPUs=4 Tasks=2 Name=first" in user(f"scontrol show step {ids['first']}")
    until(lambda: user(f"sstat -nP -j {ids['first']} -o MaxRSS") != "0K\n")
    number = ids["second"].partition(".")[2]
    pids = shell_on("n2")(f"scontrol listpids {ids['second']}").splitlines()
    assert [str(job_id), number, "0", "0"] in [line.split()[1:] for line in pids]

    watcher = user.start(f"sattach -l {ids['first']}")
    assert sorted(watcher.stdout.readline() for _ in range(2)) == ["0: up\n", "1: up\n"]
    user(f"scancel -s USR2 {ids['first']}")
    assert sorted(watcher.stdout.readline() for _ in range(2)) == ["0: usr2\n", "1: usr2\n"]
    user(f"scancel {ids['second']}")
    assert (user.wait_for("out", "137\n").count("CANCELLED AT"), user.read("second")) == (1, "up\n")
    assert "Invalid job id" in user.run(f"scancel {job_id}.9").stderr
    user(f"scancel {job_id}")
    assert cluster.site.wait(job_id)["state"] == "cancelled"
    watcher.communicate(timeout=60)
    assert {row.split("|")[1] for row in steps(user, job_id, "State")} == {"CANCELLED"}
    assert not cluster.leftovers()


def test_each_task_may_save_its_work_after_a_signal(user):
    saves = "sleep 1; echo saved $SLURM_PROCID; exit 0"
    user.write("task", f"#!/bin/bash\ntrap '{saves}' TERM\necho up\nwhile :; do sleep .1; done\n")
    for options, state in (("--signal=TERM", "completed"), ("", "cancelled")):
        job_id = user.submit("sbatch -N 2 -o %j --wrap 'srun ./task'")
        user.wait_for(str(job_id), "up\nup\n")
        user(f"scancel {options} {job_id}")
        assert user.site.wait(job_id)["state"] == state
        assert {"saved 0", "saved 1"} <= set(user.read(str(job_id)).splitlines())


def test_a_killed_srun_or_manager_loses_no_cores(cluster, user):
    script = f"""
        srun sh -c '{user.barrier.strip()}' & until [ -e reached ]; do sleep .05; done
        first=$!
        kill -9 $(pgrep -o -P $PPID -f 'fairway-keepe[r]')
        until [ $(pgrep -c -P $PPID -f 'fairway-keepe[r]') = 2 ]; do sleep .05; done
        srun echo second 2> waiting & until [ -s waiting ]; do sleep .05; done
        kill -9 $first; wait $!"""
    job_id, printed = finish(user, "-N 2", script)
    assert printed == ["second", "second"]
    assert steps(user, job_id, "State")[2:] == ["0|CANCELLED", "1|COMPLETED"]
    assert not cluster.leftovers()


def test_steps_that_end_while_the_portal_is_away_are_recorded(cluster, user):
    job_id = user.begin("sbatch", f"#!/bin/sh\nsrun sh -c '{user.barrier}exit 3'\ntouch done\n")
    cluster.site.down(signal.SIGKILL)
    user.open_barrier()
    user.wait_for("done")
    cluster.site.up().wait(job_id)
    assert steps(user, job_id, "State,ExitCode")[2:] == ["0|FAILED|3:0"]


def test_files_and_programs_are_copied_to_each_node(user):
    script = """
        head -c 3000000 /dev/urandom > data; chmod 640 data; touch -d 2020-01-01 data
        sbcast -p data $TMPDIR/copy
        srun sh -c 'cmp data $TMPDIR/copy && stat -c "%a %y" $TMPDIR/copy | cut -c1-14'
        sbcast data $TMPDIR/copy; echo $?
        sbcast -f /etc/hostname $TMPDIR/copy; echo $?
        sbcast nothing $TMPDIR/other; echo $?
        cp /bin/readlink $TMPDIR/sent
        srun --bcast=/dev/shm/ $TMPDIR/sent /proc/self/exe; srun rm /dev/shm/sent"""
    assert finish(user, "-N 2", script)[1] == [
        *("640 2020-01-01", "640 2020-01-01", "17", "0", "1", "/dev/shm/sent", "/dev/shm/sent"),
    ]


def test_an_allocation_without_a_shell_takes_steps_from_a_login_host(cluster, shell_on):
    login = shell_on("login")
    job_id = (
        login.run("salloc -N 3 --exclusive --no-shell").stderr.split("allocation ")[-1].split()[0]
    )
    printed = login(f"srun --jobid {job_id} -r 1 -N 1 -n 1 printenv SLURM_LAUNCH_NODE_IPADDR")
    assert printed == f"{cluster.hosts['login'].address}\n"
    refused = login.run("salloc -p cpu --immediate=2 true")
    assert (refused.returncode, "Requested nodes are busy" in refused.stderr) == (1, True)
    patient = login.start("salloc -p cpu --immediate=300 echo granted")
    assert "Pending job allocation" in patient.stderr.readline()
    login(f"scancel {job_id}")
    assert patient.communicate(timeout=60)[0] == "granted\n"


def test_the_list_of_nodes_is_in_the_order_of_the_ranks(user):
    """The planner takes the emptiest nodes first, and so n1 last."""
    busy = user.begin("sbatch -w n1", "#!/bin/sh\ntouch reached; sleep 99\n")
    script = f"echo $SLURMD_NODENAME $SLURM_JOB_NODELIST $SLURM_TASKS_PER_NODE; srun {WHERE}"
    assert finish(user, "-n 5", script)[1] == ["n1 n[1-3] 1,2(x2)", "12233"]
    user(f"scancel {busy}")


def test_files_name_the_nodes_of_jobs_and_steps(user):
    user.write("hosts", "\ufeff# Ranks\r\nn3*2\r\n\r\nn1,\r\n")
    listing = f"echo $SLURM_JOB_NODELIST; srun {WHERE}"
    for options in ("-w ./hosts", "-F hosts", "--nodefile=hosts -N 2"):
        assert finish(user, options, listing)[1] == ["n[1,3]", "13"]
    assert finish(user, "", f"#SBATCH -x ./hosts\n{listing}")[1] == ["n2", "2"]
    assert finish(user, "-N 3", f"srun -x ./hosts {WHERE}")[1] == ["2"]
    for command in ("srun -m arbitrary -F hosts", "SLURM_HOSTFILE=hosts srun"):
        assert user(f"{command} {WHERE}") == "331\n"
    user.write("job", f"#!/bin/sh\n{listing}\n")
    user("SLURM_HOSTFILE=hosts sbatch -W -n 3 -m arbitrary -o out job")
    assert user.read("out").split() == ["n[1,3]", "331"]
    user.write("hosts", "n1\nn2*x\n")
    assert "hosts, line 2: " in user.run("sbatch -F hosts job").stderr


def test_an_srun_that_makes_a_job_keeps_its_files_on_its_own_host(user):
    """The island cannot see the user's directory."""
    user.write("in", "a\n")
    both = "sh -c 'cat; echo b >&2'"
    user(f"srun -p far -i in -o %j.%s.both {both}; cat *.0.both > both")
    user(f"for n in 1 2; do srun -p far --open-mode=append -o out -e err {both} < in; done")
    assert [user.read(name).split()[-2:] for name in ("both", "out")] == [["a", "b"], ["a", "a"]]
    assert user.read("err").splitlines().count("b") == 2
    done = user.run("srun -p far -o /proc/none/out true")
    assert (done.returncode, "cannot open /proc/none" in done.stderr) == (1, True)
    until(lambda: not user("squeue -h"))
