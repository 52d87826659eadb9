"""Stand-in nodes whose scripts end by themselves, and which obey stop files, epochs and reboots.

They tell `Records` what they really launch, start and end.
"""

import math
import signal
import time

from tests.support.stand_in_nodes import Run, StandInNode


class SimulatedRun(Run):
    """One attempt on one node, which plays the `Script` that its job was submitted with."""

    def __init__(self, node, request):
        super().__init__(node, request)
        job_id, _, index = request["script_environment"]["FAIRWAY_JOB_ID"].partition(".")
        self.job = node.records.job(int(job_id))
        self.index = int(index or 0)
        self.is_first = request["position"] == 0
        self.lends_cores = False  # It is suspended, and other jobs may have its cores.
        self.is_ready = False
        self.result = None
        self._is_suspended_by_choice = False
        self._stop_cause = ""
        self._kill_at = math.inf

    @property
    def is_stopping(self):
        return bool(self._stop_cause)

    def prepare(self):
        """Stop the predecessors, and then start or wait for `go`."""
        records = self.node.records
        if records.has_stop_file(self):
            self.end("lost")
            return
        for predecessor in self.request["predecessors"]:
            records.write_stop_file(predecessor["token"], predecessor["positions"])
        self.is_ready = True
        if self.request["nodes"] == 1:
            self.start()
        else:
            self.node.report("ready", attempt=self.attempt_id)

    def start(self):
        if self.is_ready and self.started_at is None:
            super().start()
            if self.is_suspended:
                self._set_counting(self._is_suspended_by_choice)
            self.node.records.on_started(self)
            self.end_if_due()

    def suspend(self, by_choice):
        self._is_suspended_by_choice = by_choice
        super().suspend(by_choice)

    def stop(self, cause, at_once):
        """A script that ignores the signal runs on for the kill delay."""
        if self.started_at is None:
            self.end(cause)
        elif at_once or not self.job.script.ignores_stop:
            self.end(cause, signal=int(signal.SIGKILL if at_once else signal.SIGTERM))
        elif not self._stop_cause:
            self.resume()
            self._stop_cause = cause
            self._kill_at = time.monotonic() + self.request["kill_delay_seconds"]

    def end(self, cause="", **fields):
        super().end(cause, **fields)
        self.result = self.node.results[self.attempt_id]
        self.node.records.on_ended(self)

    def end_if_due(self):
        """End the run, as of the moment at which that was due, if the moment has passed."""
        now = time.monotonic()
        killed = {"signal": int(signal.SIGKILL)}
        if self._stop_cause:
            due, cause, fields = self._kill_at, self._stop_cause, killed
        elif self._script_ends_at() < self.deadline:
            due, cause, fields = self._script_ends_at(), "", self.job.script.result(self.index)
        else:
            due, cause, fields = self.deadline, "walltime", killed
        if due <= now:
            late = min(now - due, self.running_seconds)
            ended_at = self.node.wall_time() - late
            self.end(
                cause, ended_at=ended_at, running_seconds=self.running_seconds - late, **fields
            )

    def _script_ends_at(self):
        if self.started_at is None or self.is_suspended or not self.is_first:
            return math.inf
        return time.monotonic() + self.job.script.seconds - self.running_seconds


class SimulatedNode(StandInNode):
    run_class = SimulatedRun

    def __init__(self, node_id, records):
        super().__init__(node_id, inbox=None)
        self.records = records
        self.connection = None  # To the leader.
        self.epoch = 0  # The highest that it has seen.
        self.cut_off_until = -math.inf  # In monotonic time.
        self.launch_failure = None  # The fields of the `ended` that answers the next launch.
        self.on_launch_failure = None
        self._payload_keys = set()  # Of the large payloads that it has fetched.

    @property
    def is_cut_off(self):
        return time.monotonic() < self.cut_off_until

    def accept(self, connection, epoch):
        """Welcome a leader, in place of the one before."""
        if self.connection:
            self.connection.cut()
        self.connection = connection
        self.epoch = epoch
        self.connect()
        self._payload_keys &= {run.request["payload_key"] for run in self.runs.values()}
        for run in filter(self._lacks_payload, self.runs.values()):
            self.report("fetch", key=run.request["payload_key"])

    def report(self, message_type, **fields):
        if message_type == "ready" and not self.runs[fields["attempt"]].is_ready:
            return  # It still waits for its payload.
        if self.connection:
            self.connection.to_leader.send({"type": message_type, **fields})

    def report_usage(self):
        for run in self.runs.values():
            if run.started_at is not None:
                self.report("usage", attempt=run.attempt_id, running_seconds=run.running_seconds)

    def restart(self, keeps_spool):
        """Lose every run. The agent reports those that it finds in the spool as lost."""
        if self.connection:
            self.connection.cut()
        for run in list(self.runs.values()):
            run.end("lost", message="the node was restarted")
            run.result.pop("running_seconds", None)
        if not keeps_spool:
            self.results.clear()
            self.epoch = 0
        self._boots += 1

    def receive(self, message):
        if message["type"] == "payload":
            self._receive_payload(message["key"])
        super().receive(message)
        self.received.clear()

    def _launch(self, request):
        is_known = request["attempt"] in self.runs or request["attempt"] in self.results
        if is_known or request["incarnation"] != self.incarnation:
            return
        run = self.runs[request["attempt"]] = SimulatedRun(self, request)
        self.records.on_launched(run)
        if failure := self.launch_failure:
            self.launch_failure = None
            self.on_launch_failure()
            run.end(**failure)
        elif self._lacks_payload(run):
            self.report("fetch", key=request["payload_key"])
        else:
            run.prepare()

    def _lacks_payload(self, run):
        return run.request["payload_key"] not in ("", *self._payload_keys)

    def _receive_payload(self, key):
        self.report("fetched")
        self._payload_keys.add(key)
        for run in list(self.runs.values()):
            if run.request["payload_key"] == key and not (run.is_ready or run.result):
                run.prepare()

    def _control(self, run, message):
        if message["type"] == "stop":
            run.stop(message["cause"], message.get("at_once"))
        else:
            run.lends_cores = message.get("frees_cpus", run.lends_cores)
            super()._control(run, message)
