"""A node that is an emulated machine, with Debian's kernel, systemd, logind and sshd.

It runs the host's /usr, read-only, and shares one directory with it. Its only network is a port
on the host's loopback that leads to its sshd.
"""

import platform
import shutil
import subprocess
import textwrap
from pathlib import Path

import paramiko

from tests.support import needs
from tests.support.waiting import free_port, until

TIMEOUT_SECONDS = 300
# Two sockets, each a NUMA node, of two cores of two threads. An emulated AMD has no threads.
TOPOLOGY = ["-smp", "8,sockets=2,cores=2,threads=2"]
for _node, _cpus in enumerate(("0-3", "4-7")):
    TOPOLOGY += ["-object", f"memory-backend-ram,id=memory{_node},size=512M"]
    TOPOLOGY += ["-numa", f"node,cpus={_cpus},memdev=memory{_node}"]
MACHINE_TYPES = {
    "x86_64": (["-machine", "pc", "-cpu", "qemu64,vendor=GenuineIntel"], "ttyS0"),
    "aarch64": (["-machine", "virt", "-cpu", "cortex-a57"], "ttyAMA0"),
}
PAM = (
    "auth required pam_permit.so\naccount required pam_permit.so\nsession required pam_systemd.so\n"
)
FILES = {
    "etc/passwd": """\
        root:*:0:0::/root:/bin/sh
        messagebus:*:100:100::/:/bin/false
        sshd:*:101:100::/run/sshd:/bin/false
        ada:*:1000:1000::/home/ada:/bin/sh
        """,
    "etc/group": "root:x:0:\nmessagebus:x:100:\nada:x:1000:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "etc/hostname": "guest\n",
    "etc/machine-id": "f" * 32 + "\n",
    "etc/pam.d/sshd": PAM,
    "etc/pam.d/systemd-user": PAM,
    "etc/ssh/sshd_config": """\
        HostKey /etc/ssh/host_key
        AuthorizedKeysFile /etc/ssh/authorized_keys
        AuthenticationMethods publickey
        UsePAM yes
        Subsystem sftp internal-sftp
        """,
    "etc/systemd/logind.conf": "[Login]\nKillUserProcesses=yes\nKillExcludeUsers=\nNAutoVTs=0\n",
    "etc/systemd/system/ssh.service": """\
        [Unit]
        Wants=dbus.socket dbus.service systemd-logind.service
        After=systemd-logind.service
        [Service]
        Type=notify
        ExecStart=/usr/sbin/sshd -D -e
        ExecStartPost=/bin/echo sshd is listening
        StandardOutput=file:/dev/console
        RuntimeDirectory=sshd
        RuntimeDirectoryPreserve=yes
        """,
}


class GuestVm:
    """A QEMU guest, which starts to boot at once. Call it to run a command in it."""

    def __init__(self, directory, shared, authorised_key, *, cgroup_version):
        self.directory, self.port = directory, free_port()
        self.console, self._client = directory / "console", None
        self._admin_key = paramiko.ECDSAKey.generate()
        self._pack(shared, authorised_key)
        machine_type, terminal = MACHINE_TYPES[platform.machine()]
        options = f"console={terminal} quiet panic=-1 mitigations=off systemd.unit=ssh.service"
        options += f" systemd.unified_cgroup_hierarchy={cgroup_version - 1}"
        # Code is translated once for each address, so programs should always load at the same.
        options += " norandmaps nokaslr cryptomgr.notests init_on_alloc=0"
        command = ["setpriv", "--pdeathsig", "KILL"]  # So that it ends with a test that is killed.
        command += [needs.QEMU, *machine_type, *TOPOLOGY, "-m", "1024", "-no-reboot"]
        command += ["-accel", "tcg,thread=single"]  # With a thread for each CPU it costs far more.
        command += ["-nodefaults", "-display", "none", "-serial", "stdio", "-append", options]
        command += ["-kernel", needs.CACHE / "kernel/vmlinuz", "-initrd", directory / "initrd"]
        command += ["-netdev", f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self.port}-:22"]
        command += ["-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci"]
        for share in ("path=/usr,mount_tag=usr,readonly=on", f"path={shared},mount_tag=shared"):
            command += ["-virtfs", f"local,{share},security_model=none,multidevs=remap"]
        with open(self.console, "w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _pack(self, shared, authorised_key):
        tree = self.directory / "tree"
        admin = f"{self._admin_key.get_name()} {self._admin_key.get_base64()}\n"
        for name, text in {**FILES, "etc/ssh/authorized_keys": admin + authorised_key}.items():
            (path := tree / "files" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))
        key = tree / "files/etc/ssh/host_key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        self.host_key = " ".join(key.with_suffix(".pub").read_text().split()[:2])
        (tree / "shared-path").write_text(str(shared))
        shutil.copytree(needs.CACHE / "kernel", tree / "modules", ignore=lambda *_: ["vmlinuz"])
        shutil.copy(shutil.which("busybox"), tree / "busybox")
        shutil.copy(Path(__file__).with_name("guest_vm_init.sh"), tree / "init")
        (tree / "init").chmod(0o755)
        pack = "find . | busybox cpio -o -H newc -R 0:0 > ../initrd"
        subprocess.run(pack, shell=True, cwd=tree, check=True, capture_output=True)

    def wait_for_boot(self):
        def listening():
            assert self._process.poll() is None, self.log()
            return "sshd is listening" in self.log()

        until(listening, lambda: f"the guest to boot\n{self.log()}", TIMEOUT_SECONDS)
        self._client = self.log_in("root")

    def log_in(self, account):
        client = paramiko.Transport(("127.0.0.1", self.port))
        client.banner_timeout = client.auth_timeout = TIMEOUT_SECONDS
        client.connect(username=account, pkey=self._admin_key)
        return client

    def log(self):
        return self.console.read_text(errors="replace")

    def node_keys(self, account="root"):
        """The lines of a site file that say how to reach it."""
        return f'ssh = "{account}@127.0.0.1:{self.port}"\nhost_key = "{self.host_key}"\n'

    def __call__(self, command, client=None):
        """The output of a command that must succeed, run as root or by a client of `log_in`."""
        with (client or self._client).open_session(timeout=TIMEOUT_SECONDS) as channel:
            channel.settimeout(TIMEOUT_SECONDS)
            channel.exec_command(command)
            output, errors = channel.makefile().read(), channel.makefile_stderr().read()
            assert channel.recv_exit_status() == 0, f"{command}\n{errors.decode()}"
        return output.decode()

    def stop(self):
        if self._client:
            self._client.close()
        self._process.kill()
        self._process.wait()
