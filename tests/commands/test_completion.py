"""Completion, as bash itself computes it."""

import shlex

from portal.client import COMMANDS, SHELLS

OFFER = """
offer() {
    COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
    $(complete -p "$1" | sed 's/.*-F \\([^ ]*\\).*/\\1/')
    echo "${COMPREPLY[*]}"
}
"""


def offers(sh, script, lines):
    """A line that ends in a blank begins a new word."""
    sh.write("completion", f"{script}\n{OFFER}")
    calls = "".join(f"offer {shlex.join(line.split(' '))}\n" for line in lines)
    done = sh.run(f". ./completion\n{calls}")
    assert done.stderr == ""
    return dict(zip(lines, done.stdout.splitlines(), strict=True))


def test_fairway_and_the_commands_complete_options_choices_and_files(sh):
    sh.write("job.sh", "true\n")
    sh.write("jobs/one.sh", "true\n")
    wanted = {
        "fairway no": "node",
        "fairway node dr": "drain",
        "fairway node add --log": "--login-host",
        "fairway node add --scratch jo": "jobs",
        "fairway check --dialect s": "sge slurm",
        "fairway site apply job.": "job.sh",
        "sbatch --mem-": "--mem-per-cpu --mem-per-gpu",  # --mem-bind has no effect.
        "sbatch -p c": "cpu cpu_long",  # `closed` takes no jobs.
        "sbatch --account ": "general local",
        "sbatch --hold -n 2 job.": "job.sh",
        "qsub -j ": "oe eo n",
        "qsub -cw": "-cwd",
        "qsub -q sh": "short",
        "squeue --star": "--start",
    }
    script = sh.site.fairway("completion", "bash").stdout + sh("fairway-completion bash")
    assert offers(sh, script, wanted) == wanted
    assert sh(f". ./completion; complete -p {' '.join(COMMANDS)}").count("\n") == len(COMMANDS)
    script = sh("fairway-completion BASH", FAIRWAY_FLAVOUR="sge")
    assert offers(sh, script, ["qsub -j "]) == {"qsub -j ": "y n"}

    assert all("parsable" in sh(f"fairway-completion {shell}") for shell in SHELLS)
    done = sh.run("fairway-completion")
    assert (done.returncode, done.stderr) == (2, "usage: fairway-completion bash|zsh|fish\n")
