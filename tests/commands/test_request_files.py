"""The real client finds Grid Engine's default request files."""


def test_qsub_and_qrsh_read_the_home_and_the_directory(sh, world):
    (home := world.directory()).joinpath(".sge_request").write_text("-v A=home,B=home -o out\n")
    sh.write(".sge_request", "-cwd -v B=local\n")
    sh.environment |= {"HOME": str(home), "FAIRWAY_FLAVOUR": "sge"}
    sh.finish("qsub", "echo $A $B\n")
    assert (sh.directory / "out").read_text() == "home local\n"
    assert sh("qrsh -now n 'echo $A $B'").strip() == "home local"
