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
from scheduling.config.staging_hosts import find_node
from scheduling.core.jobspec import Staging
from scheduling.db.slices import check_client
from scheduling.dialects import job_environment
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt, Job


def storage_node(host: str, job: Job, config: ClusterConfig) -> Node:
    """Return the node through which the job's owner reaches their files on the named host."""
    node = find_node(host, config) or find_node("localhost", config)
    assert node
    if node.local and os.getuid() and job.account != pwd.getpwuid(os.getuid()).pw_name:
        # A portal without root cannot act for users, but a node that shares their files can.
        sharing = Node.objects.filter(local=False, connected=True, shared_files=True)
        return sharing.order_by("-submit_host").first() or node
    return node


class StagingResult(NamedTuple):
    """The result of staging: a message for each copy that failed, and where the output now is."""

    problems: list[str]
    output: dict[str, str]  # `stdout`, `stderr` and `output_host`, once those have been copied.


class _Copier:
    """Makes one attempt's copies over SFTP, as the job's owner, with one session for each node."""

    def __init__(self, attempt: Attempt, config: ClusterConfig, stack: ExitStack) -> None:
        self.attempt = attempt
        self.job = attempt.job
        self.config = config
        self.stack = stack
        self.outcome = StagingResult([], {})
        self._sessions: dict[Target, sftp.RemoteFiles] = {}

    def files(self, node: Node) -> sftp.RemoteFiles:
        """Return the session on a node, opening it on first use."""
        target = node.target(self.config.site.key)
        if target not in self._sessions:
            spec = self.job.spec
            groups = [spec.group, spec.submit_gid]
            is_operator = self.job.owner_id == self.config.site.operator_id
            session = sftp.open_files(
                target,
                self.job.account,
                spec.umask,
                groups,
                allow_system=is_operator,
                check=check_client,
            )
            self._sessions[target] = self.stack.enter_context(session)
        return self._sessions[target]

    @property
    def job_node_files(self) -> sftp.RemoteFiles:
        return self.files(self.config.nodes[self.attempt.node_ids[0]])

    @contextmanager
    def recording_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (*transport.FAILURES, paramiko.SFTPError) as error:
            reason = getattr(error, "strerror", None) or str(error) or "the connection was lost"
            self.outcome.problems.append(f"cannot copy {what}: {reason}")

    def stage(self, request: Staging, workdir: str) -> None:
        """Carry out one stage-in or stage-out request."""
        index = str(self.attempt.task.first_index)
        job_path = request.job_path.replace("^array_index^", index)
        storage_path = request.storage_path.replace("^array_index^", index)
        is_stage_in = request.direction == "in"
        remote = f"{request.host}:{storage_path}"
        what = f"{remote} to {job_path}" if is_stage_in else f"{job_path} to {remote}"
        with self.recording_failure(what):
            storage = self.files(storage_node(request.host, self.job, self.config))
            storage_path = storage.resolve(storage_path)
            job_path = self.job_node_files.resolve(job_path, workdir)
            if is_stage_in:
                _copy_matches(storage, storage_path, self.job_node_files, job_path)
            else:
                _copy_matches(self.job_node_files, job_path, storage, storage_path)

    def return_output(self, jobdir: str) -> None:
        """Copy the stdout and stderr that the node kept in `jobdir` to the submit host."""
        spec = self.job.spec
        run = run_context(self.attempt.task, self.config.site)
        node = storage_node(spec.submit_host, self.job, self.config)
        stdout, stderr = job_environment.output_paths(spec, run)
        streams = {"stdout": stdout}
        if stderr and stderr != stdout:
            streams["stderr"] = stderr
        copied: dict[str, str] = {}
        for stream, target in streams.items():
            with self.recording_failure(f"its {stream} to {node}:{target.path}"):
                storage = self.files(node)
                path = storage.resolve(target.path, spec.workdir)
                if storage.is_directory(path):
                    path = posixpath.join(path, target.name_in_directory)
                if target.path != os.devnull:
                    storage.make_directory(posixpath.dirname(path))
                    mode = "a" if spec.append or run.restarts or path in copied.values() else "w"
                    sftp.copy_contents(
                        self.job_node_files, f"{jobdir}/{stream}", storage, path, mode
                    )
                copied[stream] = path
        if len(copied) == len(streams):
            copied.setdefault("stderr", copied["stdout"])
            self.outcome.output.update(copied, output_host=node.name)


def _copy_matches(
    source: sftp.RemoteFiles, pattern: str, destination: sftp.RemoteFiles, target: str
) -> None:
    """Copy the files that match a pattern to `target`, or into it if it is a directory."""
    paths = source.glob(pattern)
    for path in paths:
        name = posixpath.basename(path)
        # A directory that already exists under the same name is added to, as on a second run.
        is_same = name == posixpath.basename(target) and source.is_directory(path)
        goes_inside = len(paths) > 1 or (destination.is_directory(target) and not is_same)
        sftp.copy(
            source, path, destination, posixpath.join(target, name) if goes_inside else target
        )


def stage(
    attempt: Attempt, config: ClusterConfig, direction: str, workdir: str, jobdir: str
) -> StagingResult:
    """Make an attempt's copies in one direction, "in" or "out". One failure stops no other copy.

    `jobdir` is the directory with the job's output, if the node kept that to be copied back. The
    copying stops when the shepherd no longer waits for it, as after a cancel.
    """
    with ExitStack() as stack:
        copier = _Copier(attempt, config, stack)
        for request in attempt.job.spec.staging:
            if request.direction == direction:
                copier.stage(request, workdir)
        if direction == "out" and jobdir:
            copier.return_output(jobdir)
        return copier.outcome
