"""The `Node` model: a machine's configuration, and the last state that its agent reported."""

import re
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models

from nodes.agent.daemon.workstation_activity import parse_hours
from nodes.ssh import keys

if TYPE_CHECKING:
    from nodes.ssh.transport import Target

MAX_TYPED_GPUS = 1024  # On one node.
absolute_path = RegexValidator(r"\A/", "Give a path that starts with /.")
plain_name = RegexValidator(
    r"\A[A-Za-z0-9_][A-Za-z0-9_.-]*\Z", "Use letters, digits and the marks _ . - only."
)


class Node(models.Model):
    """A machine that runs jobs.

    An admin or the site file sets the fields up to `comment`, and the scheduler sets the rest.
    """

    name = models.CharField(max_length=64, unique=True, validators=[plain_name])
    local = models.BooleanField(
        default=False, help_text="The machine that runs Fairway itself, reached without SSH."
    )
    ssh = models.CharField(
        "SSH login", max_length=300, blank=True, help_text="root@host, or user@host:port."
    )
    host_key = models.TextField(
        blank=True, help_text="The node's public host key. Without one, confirm the key it offers."
    )
    spool = models.CharField(
        max_length=1000,
        blank=True,
        validators=[absolute_path],
        help_text="A directory on the node's own disk, for the agent. Empty for the default.",
    )
    scratch = models.CharField(
        max_length=1000,
        default="/tmp",
        validators=[absolute_path],
        help_text="Where each job's TMPDIR is made.",
    )
    shared_files = models.BooleanField(
        default=True, help_text="It sees users' directories. If not, jobs' output is copied back."
    )
    submit_host = models.BooleanField(
        default=False, help_text="Users may run commands on it outside their jobs."
    )
    cpus = models.PositiveIntegerField(
        "CPUs", null=True, blank=True, help_text="Empty: all. 0 for a host that takes no jobs."
    )
    # The database's default is for the nodes that were there before cores were counted.
    count_threads = models.BooleanField(
        default=False,
        db_default=True,
        help_text="If CPUs is empty, each hardware thread is given out and charged as a core.",
    )
    mem_bytes = models.PositiveBigIntegerField(
        "memory", null=True, blank=True, validators=[MinValueValidator(1)], help_text="Empty: all."
    )
    gpus = models.PositiveIntegerField("GPUs", null=True, blank=True, help_text="Empty: all.")
    gpu_devices = models.JSONField(
        "GPU devices",
        default=list,
        blank=True,
        help_text="A device file for each GPU. Empty: the NVIDIA cards that are found.",
    )
    gpu_types = models.JSONField(
        "GPU types",
        default=list,
        db_default=[],
        blank=True,
        help_text='A type for each GPU, or one for all: ["a100"]. Empty: those that are found.',
    )
    count_mig_instances = models.BooleanField(
        "count MIG instances",
        default=True,
        db_default=False,  # As for `count_threads`.
        help_text="Each instance of a divided card is a GPU. If not, jobs get the whole card.",
    )
    jobs_per_core = models.PositiveIntegerField(
        default=1, validators=[MinValueValidator(1)], help_text="Above 1, jobs share its cores."
    )
    weight = models.PositiveIntegerField(
        default=1, help_text="Of the nodes that suit a job, those of the lowest weight are used."
    )
    features = models.JSONField(default=list, blank=True)
    resources = models.JSONField(
        default=dict, blank=True, help_text="This node's values for the site's own resources."
    )
    require_cgroups = models.BooleanField(
        default=False, help_text="Take the node out of service if its agent can make no cgroups."
    )
    harvest = models.BooleanField(
        default=False,
        help_text="A workstation: it takes jobs that opt in, while its owner is idle.",
    )
    harvest_idle_seconds = models.PositiveBigIntegerField(
        "idle time",
        default=900,
        validators=[MinValueValidator(1)],
        help_text="From the owner's last activity until jobs run.",
    )
    harvest_give_up_seconds = models.PositiveBigIntegerField(
        "give-up time", default=600, help_text="Jobs leave if the owner is active for this long."
    )
    harvest_load = models.FloatField(
        "owner's load",
        default=0.5,
        validators=[MinValueValidator(0.05), MaxValueValidator(100_000)],
        help_text="The cores that other programs may use while the owner counts as idle.",
    )
    harvest_hours = models.CharField(
        "hours", max_length=300, blank=True, help_text="Such as Mon-Fri 18:00-08:00, Sat-Sun."
    )
    drained = models.BooleanField(default=False, help_text="Running jobs go on; none starts.")
    comment = models.CharField(max_length=300, blank=True)

    connected = models.BooleanField(default=False, editable=False)
    facts = models.JSONField(default=dict, editable=False)
    last_error = models.TextField(blank=True, editable=False)
    offered_key = models.TextField(blank=True, editable=False)
    # The comment that the scheduler set when it last drained the node.
    last_fault = models.TextField(default="", db_default="", blank=True, editable=False)
    # Its health check has drained it, and nothing else has asked for that since.
    failed_check = models.BooleanField(default=False, db_default=False, editable=False)
    # Empty unless it is to reboot. See scheduling/cluster/rebooting.py for the keys.
    reboot = models.JSONField(default=dict, db_default={}, blank=True, editable=False)

    class Meta:
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if (self.local and self.ssh) or not (self.has_login or self.drained):
            raise ValidationError({"ssh": "Give either an SSH login or `local`, but not both."})
        if not isinstance(self.features, list) or any(type(f) is not str for f in self.features):
            raise ValidationError({"features": 'Give a list of words, such as ["avx512"].'})
        devices = self.gpu_devices
        if not isinstance(devices, list) or any(str(path)[:1] != "/" for path in devices):
            raise ValidationError({"gpu_devices": 'Give a list of paths: ["/dev/nvidia0"].'})
        if devices and len(set(devices)) < (self.gpus or len(devices)):
            raise ValidationError({"gpu_devices": "Give a device of its own for each GPU."})
        self._check_gpu_types()
        if not isinstance(self.resources, dict):
            raise ValidationError({"resources": 'Give names and values: {"scratch": "500GB"}.'})
        checks: dict[str, Callable[[str], Any]] = {
            "ssh": keys.parse_login,
            "host_key": keys.parse_host_key,
            "harvest_hours": parse_hours,
        }
        for field, parse in checks.items():
            try:
                if text := getattr(self, field):
                    parse(text)
            except ValueError as error:
                raise ValidationError({field: str(error)}) from None

    def _check_gpu_types(self) -> None:
        types, count = self.gpu_types, len(self.gpu_devices or ()) or self.gpus
        is_name = re.compile(r"[\w.+-]{1,64}", re.A).fullmatch
        if not isinstance(types, list) or not all(type(t) is str and is_name(t) for t in types):
            problem = 'Give a list of names, such as ["a100", "1g.10gb"].'
        elif len(types) > 1 and count and len(types) != count:
            problem = f"Give one type for all the GPUs, or one for each of the {count}."
        elif types and max(len(types), count or 0) > MAX_TYPED_GPUS:
            problem = f"A node may have {MAX_TYPED_GPUS:,} GPUs with types at most."
        else:
            return
        raise ValidationError({"gpu_types": problem})

    @property
    def has_login(self) -> bool:
        """Whether it can be reached. Only a drained node, such as an imported one, may not."""
        return self.local or bool(self.ssh)

    @property
    def total_cpus(self) -> int | None:
        """The declared CPUs, or else the cores or threads found. None if neither is known yet."""
        if self.cpus is not None:
            return self.cpus
        threads: int | None = self.facts.get("cpus")
        return threads if self.count_threads else self.facts.get("cores", threads)

    @property
    def topology(self) -> tuple[int, int, int] | None:
        """Its sockets, the cores of each, and the threads of each core, if they are known."""
        if not (cores := self.facts.get("cores")):
            return None
        return self.facts["sockets"], cores // self.facts["sockets"], self.facts["cpus"] // cores

    @property
    def threads_per_cpu(self) -> int:
        """The threads that a job gets with each CPU. It is 1 where the CPUs are threads."""
        cores = self.facts.get("cores", 0)
        return int(self.facts["cpus"] // cores) if 0 < (self.total_cpus or 0) <= cores else 1

    @property
    def schedulable_cpus(self) -> int:
        """The CPUs that jobs can be given, counting each `jobs_per_core` times. 0 if not known."""
        return (self.total_cpus or 0) * self.jobs_per_core

    @property
    def total_gpus(self) -> int:
        """The declared GPUs, or else the listed devices or types, or else the GPUs found."""
        listed = len(self.gpu_devices) or (len(self.gpu_types) if len(self.gpu_types) > 1 else 0)
        detected = listed or len(self._undivided_cards) or self.facts.get("gpus", 0)
        return int(detected if self.gpus is None else self.gpus)

    @property
    def _undivided_cards(self) -> list[str]:
        """The device files of its cards, if some have MIG instances that are not to be counted."""
        if self.count_mig_instances:
            return []
        cards = [path for path, _ in self.facts.get("gpu_cards", ())]
        return [] if cards == self.facts.get("gpu_devices") else cards

    @property
    def listed_gpu_devices(self) -> list[str]:
        """A device file for each GPU, or none if the GPUs are just those that its agent finds."""
        return self.gpu_devices or self._undivided_cards

    @property
    def type_of_each_gpu(self) -> list[str]:
        """The declared types, or else those found. It is empty unless every GPU has one."""
        total, types = self.total_gpus, self.facts.get("gpu_types", [])
        if self.gpu_types:
            types = self.gpu_types * (total if len(self.gpu_types) == 1 else 1)
        elif devices := self.listed_gpu_devices:
            found = dict(zip(self.facts.get("gpu_devices", ()), types, strict=False))
            found.update(self.facts.get("gpu_cards", ()))
            types = [found.get(path, "") for path in devices]
        types = [name.lower() for name in types[:total]]
        return types if len(types) == total and all(types) else []

    @property
    def gpus_by_type(self) -> dict[str, int]:
        """How many GPUs it has of each type, in the order of its GPUs."""
        return dict(Counter(self.type_of_each_gpu))

    @property
    def total_mem_bytes(self) -> int | None:
        """The declared memory, or else that found. None if neither is known yet."""
        return self.mem_bytes or self.facts.get("mem_total")

    @property
    def is_drained_by_fairway(self) -> bool:
        """Whether the scheduler drained the node, and no admin has changed the comment since."""
        return self.drained and bool(self.last_fault) and self.comment == self.last_fault

    @property
    def awaits_passing_check(self) -> bool:
        """Whether its failed health check is the only reason why it is drained."""
        return self.failed_check and self.is_drained_by_fairway

    @property
    def reboot_note(self) -> str:
        """How far its reboot has got, with the admin's reason, or "" if it is not to reboot."""
        if not self.reboot:
            return ""
        stage = "rebooting" if "boot" in self.reboot else "to reboot when idle"
        return f"{stage}: {self.reboot['reason']}" if self.reboot["reason"] else stage

    @property
    def problem(self) -> str:
        """Why no job can start here, or ""."""
        if not self.connected and "boot" in self.reboot:
            return self.reboot_note
        if not self.connected:
            return f"not connected: {self.last_error}" if self.last_error else "not connected"
        return self.unavailable_reason(self.facts)

    def unavailable_reason(self, facts: dict[str, Any]) -> str:
        """Return why no job can start here while the agent reports these facts, or ""."""
        if self.require_cgroups and facts.get("confinement") == "none":
            return "its agent can make no cgroups, and the node requires them"
        declared = len(self.gpu_types) if self.gpus is None else self.gpus
        if 0 < facts.get("gpus", 0) < declared and not self.gpu_devices:
            return f"it should have {declared} GPUs, and {facts['gpus']} were found"
        if self.drained:
            return "drained"
        if "boot" in self.reboot or self.reboot.get("asap"):
            return self.reboot_note
        if facts.get("unchecked"):
            return "waiting for its health check to pass"
        if self.harvest and facts.get("owner") != "away":
            return facts.get("owner_sign") or "its owner may be using it"
        return "it is overloaded" if facts.get("overloaded") else ""

    @property
    def harvest_rules(self) -> dict[str, Any] | None:
        """A workstation's rules for its agent's `harvest` message, or None for other nodes."""
        names = ("idle_seconds", "give_up_seconds", "load", "hours")
        return {name: getattr(self, f"harvest_{name}") for name in names} if self.harvest else None

    def target(self, site_id: str) -> "Target":
        """Return how to connect to this node."""
        # Imported here because it loads Paramiko, which most commands do not need.
        from nodes.ssh.transport import Target

        spool = self.spool
        if self.local and not spool:
            spool = str(settings.FAIRWAY_HOME / "spool" / str(self.pk or "portal"))
        owner = f"{site_id}-{self.pk}"
        return Target(owner, self.ssh, self.host_key, spool, settings.SSH_KEY_FILE, self.has_login)
