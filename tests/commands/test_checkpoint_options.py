"""What the commands make of a job's options for checkpoints."""


def test_qalter_overrules_what_was_said_before_and_qstat_shows_it(cli):
    job_id = cli.submit("qsub -h --checkpoint-every 01:00:00", "true")
    for options, shown in (("-c c=7", "c=7"), ("--checkpoint none", "n"), ("-c s", "s")):
        cli(f"qalter {options} {job_id}")
        assert f"Checkpoint = {shown}\n" in cli(f"qstat -f {job_id}")
    cli(f"qalter -ckpt app -c 90 {job_id}")
    words = " ".join(cli(f"qstat -j {job_id}").split())
    assert "checkpoint_object: app checkpoint_interval: 90 seconds" in words
    assert "Checkpoint=signal:USR1 CheckpointEvery=00:01:30 " in cli(f"scontrol show job {job_id}")


def test_scontrol_does_nothing_if_a_word_is_not_a_job(cli):
    for words, wrong in (("checkpoint disable 1", "disable"), ("migrate 1 n02", "n02")):
        done = cli.run(f"scontrol {words}")
        assert done.returncode and f"{wrong} is not a job; use" in done.stderr
