"""A job's GPUs, and its login environment."""

import os
import stat

import pytest

from tests.support.site import Shell


def test_no_two_jobs_share_a_gpu(sh):
    script = f"#!/bin/sh\necho [$CUDA_VISIBLE_DEVICES] >> seen\n{sh.barrier}"
    first = sh.begin("sbatch --gres=gpu:1", script)
    sh.begin("qsub -d . -l select=1:ngpus=1", script)
    sh.begin("sbatch", script, CUDA_VISIBLE_DEVICES="0")
    sh(f"scancel {first}")
    sh.begin("qsub -cwd -l gpus=1", script)
    assert sh.read("seen").split() == ["[0]", "[1]", "[]", "[0]"]


@pytest.mark.needs("root", "cgroups")
def test_a_job_can_open_only_its_own_devices(world, new_site):
    site, devices = new_site(), world.directory()
    for name, minor in (("a", 5), ("b", 7)):  # Those of /dev/zero and /dev/full.
        os.mknod(devices / name, stat.S_IFCHR | 0o666, os.makedev(1, minor))
    node = f'name = "n01"\ncpus = 4\ngpu_devices = ["{devices}/a", "{devices}/b"]\n'
    sh = Shell(site.up(f"[[nodes]]\n{node}{site.node_keys(ssh=False)}"), devices)
    opens = "$(for d in a b; do head -c1 $d > /dev/null && echo $d; done)"
    script = f"#!/bin/sh\necho {opens}.$CUDA_VISIBLE_DEVICES.$CUDA_DEVICE_ORDER >> seen\n"
    for options in ("-G 1", "-G 1", ""):
        sh.begin(f"sbatch {options}", script + sh.barrier, CUDA_DEVICE_ORDER="FASTEST_FIRST")
    assert sh.read("seen").split() == [f"{seen}.PCI_BUS_ID" for seen in ("a.0", "b.0", ".")]


@pytest.mark.needs("root", "cgroups")
def test_jobs_and_steps_get_the_devices_of_the_types_that_they_ask_for(world, new_site):
    site, devices = new_site(), world.directory()
    for name, minor in (("small", 5), ("large", 7)):
        os.mknod(devices / name, stat.S_IFCHR | 0o666, os.makedev(1, minor))
    node = f'name = "n01"\ncpus = 4\ngpu_devices = ["{devices}/large", "{devices}/small"]\n'
    node += 'gpu_types = ["a100", "1g.10gb"]\n'
    sh = Shell(site.up(f"[[nodes]]\n{node}{site.node_keys(ssh=False)}"), devices)
    sh.write("opens", "for d in small large; do true 2>&- < $d && echo $d; done; true\n")
    for name in ("a100", "1g.10gb"):
        sh.begin(f"sbatch --gres=gpu:{name}:1", f"#!/bin/sh\nsh opens >> seen\n{sh.barrier}")
    assert sh.read("seen").split() == ["large", "small"]
    sh.open_barrier()
    steps = "".join(f"srun --gres=gpu:{name}:1 sh opens\n" for name in ("a100", "1g.10gb", "t4"))
    sh.finish("sbatch -o out --gres=gpu:a100:1,gpu:1g.10gb:1", f"#!/bin/sh\n{steps}true\n")
    large, small, refusal = sh.read("out").splitlines()
    assert (large, small) == ("large", "small")
    assert "too few t4 GPUs" in refusal


@pytest.mark.needs("modules")
@pytest.mark.parametrize(
    "command", ["qsub -j oe", "qsub -cwd -j y", "sbatch", "sbatch --export=NONE"]
)
def test_module_load_works(sh, command):
    sh.write("modules/tool/1.0", "#%Module\nsetenv TOOL_HOME /opt/tool\n")
    lines = f"module use {sh.directory}/modules\nmodule load tool\necho $TOOL_HOME\nsrun true"
    sh.finish(f"{command} -o out", f"#!/bin/bash\n{lines}\n")
    assert sh.read("out") == "/opt/tool\n"


@pytest.mark.needs("modules")
def test_module_works_in_a_bash_script_whatever_the_login_shell(world, guest):
    world.guest().set_shell("/bin/sh")
    try:
        guest.finish("qsub -j oe -o out", "#!/bin/bash\ntype -t module")
        assert guest.read("out") == "function\n"
    finally:
        world.guest().set_shell("/bin/bash")


@pytest.mark.both_setups
def test_the_profile_lies_under_what_the_job_was_given(guest):
    profile = guest.home / ".bash_profile"
    profile.write_text("echo welcome\nexport ONE=profile TWO=profile\n")
    try:
        guest.finish("qsub -v TWO=job -j oe -o out", "echo $ONE $TWO")
        assert guest.read("out") == "profile job\n"
        profile.write_text("exec true\n")
        guest.finish("qsub -j oe -o out", "echo ran")
        assert "your profile ends the login shell\nran\n" in guest.read("out")
    finally:
        profile.unlink()


def test_steps_and_their_tasks_get_cards_of_their_own(sh):
    meet = "until [ $(wc -l < side) = 2 ]; do sleep .05; done"
    script = f"""#!/bin/sh
        srun -l --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES | sort
        srun -n 1 printenv CUDA_VISIBLE_DEVICES
        for n in 1 2; do
            srun -n 1 --gres=gpu:1 sh -c 'echo $CUDA_VISIBLE_DEVICES >> side; {meet}' &
        done; wait; sort side
        srun --gres=gpu:3 true || true"""
    sh.finish("sbatch -n 2 --gres=gpu:2 -o out", script)
    *seen, refusal = sh.read("out").splitlines()
    assert (seen, "too few GPUs" in refusal) == (["0: 0", "1: 1", "0,1", "0", "1"], True)


def test_slurms_variables_have_the_nodes_numbers_for_the_cards(sh):
    show = "sh -c 'echo ${SLURM_JOB_GPUS-none}/${SLURM_STEP_GPUS-none}'"
    script = f"#!/bin/sh\n{show}\nsrun -n 1 {show}\n"
    sh.finish("sbatch -G 2 -o both", f"{script}srun -n 1 --gres=gpu:1 {show}")
    sh.begin("sbatch -G 1", f"#!/bin/sh\n{sh.barrier}")
    sh.finish("sbatch -G 1 -o second", script)
    sh.finish("sbatch -o none", script, SLURM_JOB_GPUS="7", SLURM_STEP_GPUS="7")
    assert sh.read("both").split() == ["0,1/none", "0,1/0,1", "0,1/0"]
    assert sh.read("second").split() == ["1/none", "1/1"]
    assert sh.read("none").split() == ["none/none"] * 2
    assert sh("srun -G 1 printenv SLURM_STEP_GPUS") == "1\n"
