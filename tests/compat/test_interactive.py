"""Interactive jobs of all three systems, in real terminals and pipes."""

import os
import signal
import subprocess
import termios

import pytest

from tests.support.terminal import Terminal
from tests.support.waiting import is_alive, until


def newest(sh):
    return sh.site.api("GET", "jobs/?limit=1").json()[0]["id"]


@pytest.mark.parametrize("command", ["qsub -I -N hello", "qrsh", "qlogin", "srun --pty bash"])
def test_a_terminal_with_its_size_ctrl_c_and_exit_status(sh, command):
    terminal = Terminal(sh, command)
    if command.startswith("qsub"):
        terminal.expect(r"qsub: waiting for job (\d+\.hub) to start\r\nqsub: job \1 ready\r\n")
    terminal.type("echo [$FAIRWAY_JOB_ID $(stty size) $TERM $(tty)]\n")
    job_id = terminal.expect(r"\[(\d+) 24 80 vt100 /dev/pts/\d+\]")[1]
    assert sh.site.job(job_id)["state"] == "running"
    terminal.resize(50, 132)
    terminal.type("until [ \"$(stty size)\" = '50 132' ]; do sleep .05; done\n")
    terminal.type("sh -c 'echo as$0; exec sleep 999' leep\n")
    terminal.expect("asleep")
    terminal.type("\x03")
    terminal.expect(r"\^C")
    terminal.type("echo status $?; exit 5\n")
    terminal.expect("status 130")
    assert terminal.process.wait(60) == sh.site.wait(job_id)["exit_status"] == 5
    assert termios.tcgetattr(terminal.far)[3] & termios.ICANON
    if command.startswith("qsub"):
        terminal.expect(f"qsub: job {job_id}.hub completed")
    terminal.close()


@pytest.mark.needs("cgroups")
def test_the_terminal_is_inside_the_jobs_limits(sh):
    script = "echo $PBS_ENVIRONMENT $(nproc); python3 -c 'b\"x\" * 400_000_000'; exit 0"
    done = sh.run("qsub -I -l select=1:ncpus=1:mem=150mb", script)
    assert ("PBS_INTERACTIVE 1\n" in done.stdout, done.returncode) == (True, 137)
    assert "Killed for using more than its 150 MB of memory" in done.stderr


@pytest.mark.parametrize("how", ["window", signal.SIGKILL])
def test_closing_the_client_ends_the_job(sh, how):
    terminal = Terminal(sh, "qrsh")
    terminal.type("nohup sleep 999 > /dev/null & echo [$JOB_ID $!]\n")
    job_id, pid = terminal.expect(r"\[(\d+) (\d+)\]").groups()
    if how != "window":
        terminal.process.send_signal(how)
    terminal.close()
    assert (sh.site.wait(job_id)["state"], is_alive(pid)) == ("cancelled", False)


def test_a_closed_window_does_not_enter_a_half_typed_line(sh):
    terminal = Terminal(sh, "env --ignore-signal=HUP qrsh")  # As if that signal came late.
    terminal.type("echo [$JOB_ID]\n")
    job_id = terminal.expect(r"\[(\d+)\]")[1]
    terminal.type(f"cd {sh.directory}; : > entered")
    terminal.expect("tered")
    terminal.close()
    assert sh.site.wait(job_id)["state"] == "cancelled"
    assert not (sh.directory / "entered").exists()


def test_now_is_the_default_and_a_wait_can_be_given_up(sh):
    sh.begin("sbatch --exclusive", f"#!/bin/sh\n{sh.barrier}")
    done = sh.run("qrsh hostname")
    assert done.stderr == 'Your "qrsh" request could not be scheduled, try again later.\n'
    assert done.returncode == 1
    terminal = Terminal(sh, "srun --pty bash")
    job_id = terminal.expect(r"srun: job (\d+) queued and waiting for resources")[1]
    terminal.type("\x03")
    assert (sh.site.wait(job_id)["state"], terminal.close()) == ("cancelled", 130)
    patient = sh.start("qrsh -now n echo at last")
    until(lambda: newest(sh) > int(job_id))
    sh.open_barrier()
    assert patient.communicate() == ("at last\n", "")


@pytest.mark.parametrize("command", ["qrsh", "srun sh -c"])
def test_pipes_carry_any_bytes_and_keep_the_streams_apart(sh, command):
    (sh.directory / "in").write_bytes(data := os.urandom(3 << 20))
    done = sh.run(f"{command} 'cat; echo warn >&2; exit 9' < in > out")
    assert ((sh.directory / "out").read_bytes() == data, done.returncode) == (True, 9)
    assert done.stderr.startswith("warn\n")
    assert sh(f"{command} yes | head -1") == "y\n"


def test_srun_passes_on_a_second_ctrl_c_and_names_a_missing_program(sh):
    terminal = Terminal(
        sh, "srun -n 2 sh -c 'trap \"echo caught; exit 3\" INT; echo set; sleep 99'"
    )
    terminal.expect(r"set\s+set")
    terminal.type("\x03")
    terminal.expect(r"(?s)one more within 1 sec to abort.*tasks 0-1: running")

    def has_ended():  # On a busy machine, a second one may come too late.
        terminal.type("\x03")
        return "sending" in terminal.expect("one more|sending Ctrl-C")[0]

    until(has_ended)
    until(lambda: terminal.expect("") and terminal.seen.count("caught") == 2)
    assert (terminal.process.wait(60), terminal.close()) == (3, 3)
    assert "nope: No such file or directory" in sh.run("srun nope").stderr


def test_a_deleted_jobs_client_says_so_and_another_terminal_can_join_a_job(sh):
    first = Terminal(sh, "qsub -I")
    job_id = first.expect(r"job (\d+).hub ready")[1]
    assert sh(f"srun --jobid {job_id} --overlap printenv FAIRWAY_JOB_ID") == f"{job_id}\n"
    sh(f"qdel {job_id}")
    first.expect(f"qsub: job {job_id}: Cancelled by")
    assert first.process.wait(60) == first.close() != 0


@pytest.fixture
def screen(sh):
    """An X server that lets in only those who have its cookie."""
    variables = {"XAUTHORITY": str(sh.directory / "cookies")}
    sh("touch cookies; xauth add :0 . $(mcookie)", **variables)
    # hwloc tries the first ten displays, and would complain in the output of other tests' MPI jobs.
    display = f":{100 + os.getpid() % 900}"
    command = ["Xvfb", display, "-displayfd", "1", "-screen", "0", "321x123x24", "-nolisten", "tcp"]
    server = subprocess.Popen([*command, "-auth", variables["XAUTHORITY"]], stdout=subprocess.PIPE)
    variables["DISPLAY"] = f":{int(server.stdout.readline())}"
    sh("xauth add $DISPLAY . $(xauth list :0 | awk '{print $3}')", **variables)
    yield variables
    server.terminate()
    server.communicate()


@pytest.mark.needs("xvfb")
def test_an_x_client_reaches_the_users_screen(sh, screen):
    sh.write("xterm", '#!/bin/sh\necho "$* $DISPLAY"; xdpyinfo\n')
    shown = sh(f"qsh -v PATH={sh.directory}:/usr/bin -- -title mine", **screen)
    assert shown.startswith("-title mine 127.0.0.1:") and "321x123 pixels" in shown
    for command in ("qsh xdpyinfo", "qsub -I -X -- xdpyinfo", "srun --x11 xdpyinfo"):
        assert "321x123 pixels" in sh(command, **screen)
    stranger = sh.run("qsh 'XAUTHORITY=/dev/null xdpyinfo'", **screen)
    assert (stranger.returncode, "pixels" in stranger.stdout) == (1, False)
    assert sh("qrsh -DISPLAY=10.1.1.1:0.0 printenv DISPLAY", **screen) == "10.1.1.1:0.0\n"
    assert "qsh needs DISPLAY" in sh.run("qsh").stderr


def test_srun_heeds_its_options_inside_and_outside_a_job(sh):
    sh("mkdir sub; salloc srun -D sub -o in pwd; srun -D sub -o out pwd")
    sh("salloc srun -D sub -o in%t pwd; srun -D sub -o out%t pwd")
    for name in ("in", "out", "sub/in0", "sub/out0"):
        assert sh.read(name) == f"{sh.directory}/sub\n"
    for command in ("srun", "salloc srun"):
        done = sh.run(f"{command} -D typo -o kept echo data")
        assert (done.returncode, "typo: No such file" in sh.read("kept")) == (2, True)
        done = sh.run(f"{command} echo data > /dev/full")
        assert (done.returncode, "No space left" in done.stderr) == (1, True)
        assert sh(f"{command} cat <&- >&-; echo $?") == "0\n"
        assert sh(f"{command} -J named printenv SLURM_JOB_NAME") == "named\n"
    for arguments, text in (("--jobid= true", "is empty"), ("echo a :", "No command given")):
        assert text in sh.run(f"srun {arguments}").stderr
    assert sh("salloc srun --pty -D /usr pwd").split()[-1] == "/usr"
    assert sh("srun --export=ALL,WORD= printenv WORD", WORD="x") == "\n"
    assert sh("srun -O -n 40 echo x").split() == ["x"] * 40
    assert "nope: No such file" in sh.run("srun -i nope cat").stderr
    assert (
        "Requested nodes are busy"
        in sh.run("salloc --exclusive env -u SLURM_JOB_ID srun -I true").stderr
    )


def test_salloc_says_at_once_that_its_allocation_has_ended(sh):
    terminal = Terminal(sh, "salloc cat")
    job_id = terminal.expect(r"Granted job allocation (\d+)")[1]
    sh(f"scancel {job_id}")
    terminal.expect(f"Job allocation {job_id} has been revoked")
    terminal.type("\x04")
    assert terminal.process.wait(60) == terminal.close() != 0


def test_srun_in_the_background_leaves_the_terminal_alone(sh):
    terminal = Terminal(sh, "bash --norc -i")
    terminal.type(f"srun sh -c '{sh.barrier.strip()}'\n")
    sh.wait_for("reached")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.type("bg; sh -c 'echo be$0; until [ -e open ]; do sleep .05; done' hind\n")
    terminal.expect("behind")
    terminal.type("wait %1; echo status $?\n")
    sh.open_barrier()
    terminal.expect("status 0")
    terminal.close()
