"""What a task on another node takes from the command that starts it."""

import grp

SHOW = """#!/bin/bash
echo $(hostname) $(ulimit -Ss) $(ulimit -Hn) $(ulimit -St) $(umask) $(id -gn) $(cd $TMPDIR && pwd)
"""
LAUNCHERS = (
    "srun -w n2 -n 1",
    "srun --pty -w n2",
    "pbsdsh -h n2",
    "qrsh -inherit n2",
    "fairway-rsh n2",
    "fairway-rsh -x -o BatchMode=yes n2 -n",
)


def test_every_launcher_passes_on_its_callers_limits_umask_group_and_tmpdir(cluster, user):
    user.write("show", SHOW)
    user.write("launch", "".join(f"{launcher} ./show\n" for launcher in LAUNCHERS))
    script = f"""#!/bin/bash
        ulimit -n 500; ulimit -t 900; umask 077
        sg {cluster.guest.group} -c "TMPDIR=$PWD/sc bash -ec 'ulimit -s unlimited; . launch'" """
    user.finish("sbatch -N 2 -o out", script)
    wanted = f"n2 unlimited 500 900 0077 {cluster.guest.group} {user.directory}/sc"
    assert user.read("out").splitlines() == [wanted] * len(LAUNCHERS)
    assert (user.directory / "sc").is_dir() and not cluster.leftovers()


def test_a_task_has_its_own_nodes_tmpdir_unless_its_caller_chose_one_outside(cluster, user):
    there = "fairway-rsh n2 'cd $TMPDIR && pwd'"
    script = f"#!/bin/sh\n{there}\nTMPDIR=$TMPDIR/part {there}\nTMPDIR=/proc/none {there}\n"
    user.finish("sbatch -N 2 -o out -e err", script)
    own, within, instead = user.read("out").split()
    assert own.startswith(str(cluster.hosts["n2"].scratch))
    assert (within, instead) == (f"{own}/part", own)
    assert "cannot make TMPDIR /proc/none" in user.read("err")


def test_a_tmpdir_that_sbatch_is_given_by_name_holds_on_every_node(user):
    script = "#!/bin/sh\ntouch $TMPDIR/script; srun sh -c 'touch $TMPDIR/$(hostname)'"
    user.finish(f"sbatch -N 2 --export=ALL,TMPDIR={user.directory}/kept", script)
    assert {path.name for path in (user.directory / "kept").iterdir()} == {"script", "n1", "n2"}


def test_a_task_says_so_if_its_node_lacks_its_callers_directory(cluster, user):
    script = "#!/bin/sh\nmkdir /dev/shm/only-here; cd /dev/shm/only-here; fairway-rsh n2 pwd"
    user.finish("sbatch -N 2 -o out", script)
    warning = f"fairway: this node has no /dev/shm/only-here; starting in {user.directory}"
    assert sorted(user.read("out").splitlines()) == [str(user.directory), warning]


def test_srun_passes_on_only_the_limits_that_propagate_names(user):
    script = """#!/bin/bash
        ulimit -Ss 20000; ulimit -St 900
        srun --propagate=CPU bash -c 'echo $(ulimit -Ss) $(ulimit -St)'
        srun --propagate=CPU -w n1 -n 1 bash -c 'echo $(ulimit -Ss) $(ulimit -St)'"""
    user.finish("ulimit -Ss 9000; sbatch -N 2 -o out", script)
    assert user.read("out").splitlines() == ["9000 900"] * 3


def test_a_limit_for_each_slot_is_each_nodes_own_and_no_caller_passes_it(user):
    script = """
        there() { qrsh -inherit $1 "bash -c 'ulimit -f'"; }
        there n2; qrsh -inherit n2 "fairway-rsh n1 \\"bash -c 'ulimit -f'\\""
        ulimit -f 1500; there n2; ulimit -f 100; there n2"""
    user.finish("qsub -cwd -o out -pe mpi 3 -l fsize=1M", script)
    assert user.read("out").split() == ["1024", "2048", "1024", "100"]


def test_a_login_hosts_own_limits_and_tmpdir_do_not_follow_sallocs_steps(cluster, user, shell_on):
    user.write("show", SHOW)
    steps = "umask 027; srun ./show; TMPDIR=$PWD srun ./show"
    before = (
        f"ulimit -Ss 20000; ulimit -n 500; ulimit -t 900; export TMPDIR={user.directory.parent}"
    )
    printed = shell_on("login")(f"{before}; salloc -Q sh -c '{steps}'")
    first, second = map(str.split, printed.splitlines())
    assert (first[1], first[2] != "500", *first[3:5]) == ("20000", True, "unlimited", "0027")
    assert first[-1].startswith(str(cluster.hosts["n1"].scratch))
    assert second[-1] == str(user.directory)


def test_staged_files_and_returned_output_have_the_jobs_group(cluster, user):
    group = cluster.guest.group
    attributes = f"group_list={group},stageout=result@localhost:{user.directory}/result"
    user.finish(f"qsub -q far -j oe -o out -W {attributes}", "id -gn | tee result")
    for name in ("out", "result"):
        assert user.read(name) == f"{group}\n"
        assert (user.directory / name).stat().st_gid == grp.getgrnam(group).gr_gid
