"""Copying a job's files to its first node before it runs, and back afterwards."""

import os
import posixpath
import pwd
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import paramiko

from nodes.models import Node
from nodes.ssh import sftp, transport
from nodes.ssh.transport import Target
from scheduling.config.cluster_config import ClusterConfig
from scheduling.config.staging_hosts import node_called
from scheduling.core.jobspec import Staging
from scheduling.dialects import job_environment
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt, Job


def holder(host: str, job: Job, config: ClusterConfig) -> Node:
    """Where to reach the files that the job's owner has on that host."""
    node = node_called(host, config) or node_called("localhost", config)
    assert node
    if node.local and os.getuid() and job.account != pwd.getpwuid(os.getuid()).pw_name:
        # A portal without root cannot act for users, but a node that shares their files can.
        sharing = Node.objects.filter(local=False, connected=True, shared_files=True)
        return sharing.order_by("-submit_host").first() or node
    return node


class Outcome(NamedTuple):
    problems: list[str]
    output: dict[str, str]  # `stdout`, `stderr` and `output_host`, once those have been copied.


class _Copier:
    def __init__(self, attempt: Attempt, config: ClusterConfig, stack: ExitStack) -> None:
        self.attempt, self.job, self.config, self.stack = attempt, attempt.job, config, stack
        self.outcome, self._open = Outcome([], {}), dict[Target, sftp.Files]()

    def files(self, node: Node) -> sftp.Files:
        if (target := node.target(self.config.site.key)) not in self._open:
            job, is_operator = self.job, self.job.owner_id == self.config.site.operator_id
            umask, groups = job.spec.umask, [job.spec.group, job.spec.submit_gid]
            opening = sftp.open_files(target, job.account, umask, groups, allow_system=is_operator)
            self._open[target] = self.stack.enter_context(opening)
        return self._open[target]

    @property
    def at_job(self) -> sftp.Files:
        return self.files(self.config.nodes[self.attempt.node_ids[0]])

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except (*transport.FAILURES, paramiko.SFTPError) as error:
            why = getattr(error, "strerror", None) or str(error) or "the connection was lost"
            self.outcome.problems.append(f"cannot copy {what}: {why}")

    def stage(self, wish: Staging, workdir: str) -> None:
        index = str(self.attempt.task.first_index)
        local, remote = (
            p.replace("^array_index^", index) for p in (wish.job_path, wish.storage_path)
        )
        inward, far = wish.direction == "in", f"{wish.host}:{remote}"
        with self.trying(f"{far} to {local}" if inward else f"{local} to {far}"):
            store = self.files(holder(wish.host, self.job, self.config))
            ends = [
                (store, store.resolve(remote)),
                (self.at_job, self.at_job.resolve(local, workdir)),
            ]
            (source, pattern), (sink, target) = ends if inward else ends[::-1]
            paths = source.matches(pattern)
            for path in paths:
                name = posixpath.basename(path)
                # A directory that is there under the same name is added to, as on a second run.
                is_same = name == posixpath.basename(target) and source.is_directory(path)
                into = len(paths) > 1 or (sink.is_directory(target) and not is_same)
                sftp.copy(source, path, sink, posixpath.join(target, name) if into else target)

    def return_output(self, jobdir: str) -> None:
        spec, run = self.job.spec, run_context(self.attempt.task, self.config.site)
        node, found = holder(spec.submit_host, self.job, self.config), dict[str, str]()
        out, error = job_environment.outputs(spec, run)
        streams = {"stdout": out} | ({"stderr": error} if error and error != out else {})
        before = len(self.outcome.problems)
        for stream, target in streams.items():
            with self.trying(f"its {stream} to {node}:{target.path}"):
                store = self.files(node)
                if store.is_directory(path := store.resolve(target.path, spec.workdir)):
                    path = posixpath.join(path, target.name_in_directory)
                if target.path != os.devnull:
                    store.make_directory(posixpath.dirname(path))
                    how = "a" if spec.append or run.restarts or path in found.values() else "w"
                    sftp.pour(self.at_job, f"{jobdir}/{stream}", store, path, how)
                found[stream] = path
        if len(self.outcome.problems) == before:
            self.outcome.output.update({"stderr": found["stdout"], **found}, output_host=node.name)


def stage(
    attempt: Attempt, config: ClusterConfig, direction: str, workdir: str, jobdir: str
) -> Outcome:
    """`jobdir` has the job's output, if the node kept that. One failure stops no other copy."""
    with ExitStack() as stack:
        copier = _Copier(attempt, config, stack)
        for wish in attempt.job.spec.staging:
            if wish.direction == direction:
                copier.stage(wish, workdir)
        if direction == "out" and jobdir:
            copier.return_output(jobdir)
        return copier.outcome
