"""What the commands make of a job's options for checkpoints."""


def test_qalter_overrules_what_was_said_before_and_qstat_shows_it(sh):
    job_id = sh.submit("qsub -h --checkpoint-every 01:00:00", "true")
    for options, shown in (("-c c=7", "c=7"), ("--checkpoint none", "n"), ("-c s", "s")):
        assert f"Checkpoint = {shown}\n" in sh(f"qalter {options} {job_id} && qstat -f {job_id}")
    words = " ".join(sh(f"qalter -ckpt app -c 90 {job_id} && qstat -j {job_id}").split())
    assert "checkpoint_object: app checkpoint_interval: 90 seconds" in words
    assert "Checkpoint=signal:USR1 CheckpointEvery=00:01:30 " in sh(f"scontrol show job {job_id}")


def test_scontrol_does_nothing_if_a_word_is_not_a_job(sh):
    for words, wrong in (("checkpoint disable 1", "disable"), ("migrate 1 n02", "n02")):
        done = sh.run(f"scontrol {words}")
        assert done.returncode and f"{wrong} is not a job; use" in done.stderr
