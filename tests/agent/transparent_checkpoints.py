"""CRIU's steps in test_systemd_guest.py. CRIU does not work on every kernel that runs tests."""

import re
import tempfile
from pathlib import Path

COUNTER = """#!/bin/sh
#SBATCH --checkpoint=criu -w root -o out.%j -e err.%j
echo began $$ $PPID; echo note > $TMPDIR/note; exec 3> $TMPDIR/counts 4< input
sh -c 'n=0
while [ $n -lt 9 ]; do
    read limit < limit
    if [ $n -lt $limit ]; then n=$((n + 1)); echo $n; echo $n >&3; else sleep .3; fi
done'
echo $(cat $TMPDIR/note $TMPDIR/counts - <&4) $(id -un) $(env -u OMP_NUM_THREADS nproc)
exit 6
"""
STEPPER = """#!/bin/sh
#SBATCH --checkpoint=criu -w root -o out.%j -e err.%j
echo began; exec 3< input
while read step < limit; do
    case $step in
    1) exec 4> $TMPDIR/gone; rm $TMPDIR/gone; echo deleted;;
    2) exec 4>&-; echo closed;;
    9) exit 6;;
    esac
    sleep .3
done
"""


class Job:
    """A job of the user ada, which goes as far as the digit in the file `limit` lets it."""

    def __init__(self, guest, script, limit):
        self.guest, self.here = guest, Path(tempfile.mkdtemp(dir=guest.sh.directory))
        self.here.chmod(0o777)
        guest.sh.write(self.here / "input", "input\n")
        guest.sh.write(self.here / "limit", f"{limit}\n")
        request = {"script": script, "workdir": str(self.here)}
        self.id = guest.site.api("POST", "jobs/", user="ada", json=request).json()["id"]

    def allow(self, limit):
        with open(self.here / "limit", "r+") as file:  # So that it is never empty.
            file.write(str(limit))

    def lines(self, stream="out"):
        path = self.here / f"{stream}.{self.id}"
        return path.read_text().splitlines() if path.exists() else []

    def until_printed(self, line, times=1):
        self.guest.until(lambda: self.lines().count(line) >= times, f"{line} in the output")

    def history(self):
        return re.sub(r"\n +", " ", self.guest.sh(f"tracejob {self.id}"))  # It folds long lines.

    def noted(self, *starts, after=0):
        """The first note in its history, past that many characters, with one of these starts."""
        pattern = re.compile(f"({'|'.join(starts)}).*")
        return self.guest.until(lambda: pattern.search(self.history(), after), starts)[0]

    def scontrol(self, command, *starts):
        known = len(self.history())
        self.guest.sh(f"scontrol {command} {self.id}")
        return self.noted(*starts, after=known)

    def checkpoint(self, command="checkpoint create"):
        return self.scontrol(command, "Checkpointed", "No checkpoint")


def a_program_that_knows_nothing_of_them_counts_on(guest):
    job = Job(guest, COUNTER, 3)
    job.until_printed("3")
    began = job.lines()[0]
    first_cgroup = guest.cgroup_of(began.split()[1])
    assert job.checkpoint().startswith("Checkpointed")
    job.allow(5)
    job.until_printed("5")

    guest.vm(f"kill -KILL {began.split()[2]}")  # Its shepherd, so the attempt is lost.
    job.until_printed("5", times=2)
    job.noted("Started on root, from the checkpoint")
    script = guest.vm("pgrep -o -u ada -f /script").strip()
    assert guest.cgroup_of(script) != first_cgroup
    assert "/fairway-" in guest.cgroup_of(script).rpartition(".scope")[2]
    assert guest.vm(f"grep NSpid /proc/{script}/status").split()[2] == began.split()[1]

    assert job.checkpoint("requeue").startswith("Checkpointed")  # Of a job that was restored.
    job.allow(9)
    assert guest.result(job.id)["exit_status"] == 6
    assert job.lines() == [began, *"12345456789", "note 1 2 3 4 5 6 7 8 9 input ada 2"]
    assert guest.vm(f"find /tmp /var/spool/fairway -name '{job.id}.*.job' -o -name '*.criu'") == ""


def what_is_unsafe_is_refused_with_a_warning_to_the_job(guest):
    job = Job(guest, STEPPER, 1)
    job.until_printed("deleted")
    assert job.checkpoint().endswith("the job has a deleted file open")
    job.allow(2)
    job.until_printed("closed")

    def refusal_after(change):
        directory = job.checkpoint("requeuehold").rpartition(", in ")[2]
        guest.until(lambda: guest.site.job(job.id)["state"] == "held", "the job to be held")
        guest.vm(change.format(directory))
        began = job.lines().count("began")
        started = job.scontrol("release", "Started")
        job.until_printed("began", began + 1)
        problem = started.partition("from the beginning: ")[2]
        assert f"Warning: the job starts from the beginning, for {problem}" in job.lines("err")
        return problem

    flip = "printf x | dd of={}/pages-1.img bs=1 seek=99 conv=notrunc"
    assert refusal_after(flip).endswith("its file pages-1.img has been changed")
    # From the beginning it cannot open the file either, and so it ends.
    secret = f"echo secret > /root/input; chmod 600 /root/input; ln -sf /root/input {job.here}"
    assert refusal_after(secret).endswith("input again: Permission denied")
    assert guest.result(job.id)["state"] == "failed"
