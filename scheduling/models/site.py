"""The site-wide settings, the site's own resources, and the scheduler's state."""

import secrets
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models

from nodes.models import plain_name
from scheduling.core import charging
from scheduling.indices import MAX_TASKS


def random_key() -> str:
    """Return a short random text. Migrations import this function by name."""
    return secrets.token_hex(6)


def _is_account_or_group(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name.removeprefix("@").strip())


def check_submit_filter(source: str) -> None:
    """Validate a submit filter without running it. Migrations import this function by name."""
    try:
        names = compile(source, "submit_filter", "exec", dont_inherit=True).co_names
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ValidationError(f"It is not valid Python: {error}.") from None
    if "filter_job" not in names:
        raise ValidationError("It must define or import the function filter_job(job).")


def _retention_field(
    label: str, what: str, **options: Any
) -> "models.PositiveIntegerField[int | None, int | None]":
    return models.PositiveIntegerField(
        label,
        null=True,
        blank=True,
        validators=[MinValueValidator(1), MaxValueValidator(36500)],
        help_text=f"In days. {what} Empty: for ever.",
        **options,
    )


BILLING_CHOICES = [
    (charging.NODE_SHARE, "node_share: a job's largest share of each node"),
    (charging.SUM, "sum: the sum of its weighted resources"),
    (charging.MAX, "max: the largest of its weighted resources"),
]
MIN_HALF_LIFE_SECONDS = 12 * 3600  # The ledger's sums are by day.


def billing_weights_field() -> "models.JSONField[Any, Any]":
    return models.JSONField(
        default=dict,
        blank=True,
        help_text='For sum or max: {"cores": 1, "mem_gb": 0.25, "gpus": 8, "gpu:a100": 16}.'
        " Left out, a core is 1 and the rest are free.",
    )


def checked_weights(rule: str, weights: object) -> object:
    """Return the value of `billing_weights` to store, or raise ValidationError."""
    weights = {} if weights is None else weights
    try:
        charging.Billing.parse(rule, weights)
    except ValueError as error:
        raise ValidationError({"billing_weights": f"{error}."}) from None
    return weights


class Site(models.Model):
    """The site-wide settings, in one row. sitefile/schema.py has their keys in the site file."""

    key = models.CharField(max_length=16, default=random_key, editable=False)
    name = models.CharField(
        max_length=64,
        default="fairway",
        validators=[plain_name, RegexValidator(r"\A[A-Za-z_]", "Start with a letter.")],
        help_text="The server part of a PBS job id.",
    )
    flavour = models.CharField(
        max_length=8,
        choices=[("pbs", "PBS"), ("sge", "Grid Engine")],
        default="pbs",
        help_text="Whose qsub and qstat a user gets, unless FAIRWAY_FLAVOUR says otherwise.",
    )
    default_queue = models.ForeignKey(
        "Queue", models.PROTECT, null=True, blank=True, help_text="Empty: the oldest queue."
    )
    default_qos = models.ForeignKey(
        "Qos",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        verbose_name="default QOS",
        help_text="Empty: a job need not have one.",
    )
    default_ncpus = models.PositiveIntegerField(
        "default cores", default=1, validators=[MinValueValidator(1)], help_text="For each chunk."
    )
    default_mem_bytes = models.PositiveBigIntegerField(
        "default memory",
        null=True,
        blank=True,
        validators=[MinValueValidator(1 << 20)],
        help_text="For each chunk. Empty: a node's memory shared equally among its cores.",
    )
    default_walltime_seconds = models.PositiveBigIntegerField(
        "default walltime", null=True, blank=True, help_text="Empty: no limit."
    )
    max_array_size = models.PositiveIntegerField(
        default=100_000, validators=[MinValueValidator(1), MaxValueValidator(MAX_TASKS)]
    )
    max_queued_tasks = models.PositiveIntegerField(
        default=MAX_TASKS,
        validators=[MinValueValidator(1)],
        help_text="For each user: tasks that wait or run. A job that is no array has one.",
    )
    lead_reservation_core_hours = models.PositiveIntegerField(
        "leads' reservations",
        null=True,
        blank=True,
        help_text="The core-hours that a project may have reserved before an admin must approve."
        " Empty: half a day of the whole cluster, and 1,000 at most.",
    )
    backfill_depth = models.PositiveIntegerField(
        default=5,
        validators=[MaxValueValidator(200)],
        help_text="How many blocked jobs get a protected start. 0 turns backfilling off.",
    )
    fair_share_points = models.PositiveIntegerField(
        default=3500, help_text="The priority that the best fair share gives."
    )
    age_points = models.PositiveIntegerField(
        default=1000, validators=[MinValueValidator(1)], help_text="The priority for a week's wait."
    )
    age_ceiling_seconds = models.PositiveBigIntegerField(
        "age ceiling", default=0, help_text="A longer wait gains no more priority. 0: no ceiling."
    )
    size_points = models.IntegerField(
        default=0,
        help_text="The priority for asking for all cores. Below 0 favours small jobs.",
    )
    fair_share_half_life_seconds = models.PositiveBigIntegerField(
        "fair share half-life",
        default=7 * 86400,
        validators=[MaxValueValidator(3650 * 86400)],
        help_text="After this long, past use counts half. 0: it counts for ever.",
    )
    billing = models.CharField(
        max_length=16,
        choices=BILLING_CHOICES,
        default=charging.NODE_SHARE,
        help_text="What a job pays for in core-hours and in fair share, from its start.",
    )
    billing_weights = billing_weights_field()
    node_grace_seconds = models.PositiveBigIntegerField(
        "node grace", default=300, help_text="The silence after which a node's jobs count as lost."
    )
    kill_delay_seconds = models.PositiveBigIntegerField(
        "kill delay", default=10, help_text="From telling a job to stop to killing it."
    )
    max_processes = models.PositiveIntegerField(
        "most processes",
        null=True,
        blank=True,
        validators=[MinValueValidator(16), MaxValueValidator(4_000_000)],
        help_text="Processes and threads of one job on one node. Empty: by its cores.",
    )
    private_jobs = models.BooleanField(
        default=False, help_text="Users see only their own jobs, and leads those of their projects."
    )
    private_tmp = models.BooleanField(
        "private /tmp",
        default=False,
        help_text="Give each job a /tmp and a /dev/shm of its own, on nodes whose agent is root.",
    )
    ssh_needs_job = models.BooleanField(
        "ssh needs a job",
        default=False,
        help_text="Only users with a job on a node may log in there, and their sessions join it."
        " Each node's PAM must be set up for this.",
    )
    ssh_always_allowed = models.JSONField(
        "ssh is always allowed for",
        default=list,
        blank=True,
        help_text="Besides root and the agent's login: Unix accounts and groups,"
        ' as ["ada", "@ops"].',
    )
    prolog = models.TextField(
        blank=True, help_text="A shell command that each node of a job runs before it."
    )
    epilog = models.TextField(blank=True, help_text="Likewise, after it.")
    health_check = models.TextField(blank=True, help_text="One that every node runs now and then.")
    fence = models.TextField(
        blank=True,
        help_text="One that the controller runs to turn a silent node off, before its jobs rerun.",
    )
    submit_filter = models.TextField(
        blank=True,
        validators=[check_submit_filter],
        help_text="Python that defines filter_job(job), which may change or refuse each request.",
    )
    submit_filter_time_limit_seconds = models.PositiveBigIntegerField(
        "submit filter time limit",
        default=3,
        validators=[MinValueValidator(1), MaxValueValidator(20)],
        help_text="For one job. If it takes longer, that job is refused.",
    )
    reboot = models.TextField(
        blank=True,
        default="",
        db_default="",
        help_text="One that an idle node runs to reboot, when an admin has asked for that.",
    )
    health_check_resumes = models.BooleanField(
        default=True,
        db_default=True,
        help_text="A node that its health check has drained is resumed when the check passes.",
    )
    health_check_interval_seconds = models.PositiveBigIntegerField(
        "health check interval", default=300, validators=[MinValueValidator(1)]
    )
    script_time_limit_seconds = models.PositiveBigIntegerField(
        "script time limit",
        default=120,
        validators=[MinValueValidator(1)],
        help_text="For each of those. One that takes longer has failed.",
    )
    checkpoint_directory = models.CharField(
        max_length=1000,
        default="~/.fairway/checkpoints",
        validators=[RegexValidator(r"\A~?/", "Give a path that starts with / or ~/.")],
        help_text="On a file system that all nodes share. {user} stands for the job's account.",
    )
    checkpoint_time_limit_seconds = models.PositiveBigIntegerField(
        "checkpoint time limit",
        default=300,
        validators=[MinValueValidator(1)],
        help_text="How long a job may take to save its state.",
    )
    overload = models.FloatField(
        null=True,
        blank=True,
        validators=[MinValueValidator(0.1), MaxValueValidator(1000)],
        help_text="The load for each core above which work is moved off a node. Empty: none is.",
    )
    overload_seconds = models.PositiveBigIntegerField(
        "overload time", default=600, help_text="How long the load must last, before each move."
    )
    keep_environment_days = _retention_field(
        "keep environments", "The variables that jobs were given, from each job's end.", default=5
    )
    keep_events_days = _retention_field("keep events", "Jobs' histories, from the end of each job.")
    keep_samples_days = _retention_field(
        "keep samples", "Jobs' charts of CPU and memory, likewise."
    )
    keep_mail_days = _retention_field("keep mail", "Mail that was sent or given up.")
    keep_audit_days = _retention_field("keep the audit log", "Changes to settings.")
    operator = models.ForeignKey(
        settings.AUTH_USER_MODEL,
        models.SET_NULL,
        null=True,
        editable=False,
        help_text="Who ran `fairway up`: the one user whose jobs may run as a system account.",
    )

    class Meta:
        verbose_name = verbose_name_plural = "site settings"

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        self.billing_weights = checked_weights(self.billing, self.billing_weights)
        if 0 < (self.fair_share_half_life_seconds or 0) < MIN_HALF_LIFE_SECONDS:
            problem = "Give 12 hours or more, or 0 for no decay."
            raise ValidationError({"fair_share_half_life_seconds": problem})
        # Browsers send CR LF.
        for name in ("prolog", "epilog", "health_check", "fence", "reboot", "submit_filter"):
            setattr(self, name, getattr(self, name).replace("\r\n", "\n"))
        names = self.ssh_always_allowed = self.ssh_always_allowed or []
        if not (isinstance(names, list) and all(map(_is_account_or_group, names))):
            problem = 'Give a list of Unix accounts and groups, such as ["ada", "@ops"].'
            raise ValidationError({"ssh_always_allowed": problem})


class Resource(models.Model):
    """A resource that the site defines and jobs may ask for, such as a licence."""

    name = models.CharField(
        max_length=64,
        unique=True,
        validators=[
            RegexValidator(r"\A[a-z_][a-z0-9_.-]*\Z", "Use lower-case letters and digits.")
        ],
    )
    kind = models.CharField(
        max_length=8,
        default="count",
        choices=[
            ("count", "count: a number that jobs use up"),
            ("size", "size: bytes that jobs use up"),
            ("text", "text: a node's value must match"),
            ("flag", "flag: a node has it or not"),
        ],
    )
    means = models.CharField(
        max_length=8,
        blank=True,
        choices=[("mem", "memory"), ("gpus", "GPUs"), ("scratch", "scratch space")],
        help_text="Make the name stand for a built-in resource.",
    )
    total = models.PositiveBigIntegerField(
        null=True, blank=True, help_text="For the whole cluster, such as licences. Empty: by node."
    )

    class Meta:
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    def clean(self) -> None:
        if self.name in ("cpus", "mem", "gpus", "scratch"):
            raise ValidationError({"name": f"{self.name} is built in."})
        if self.total is not None and (self.means or self.kind in ("text", "flag")):
            raise ValidationError({"total": "Only a count or a size of its own has a total."})


class SchedulerState(models.Model):
    """The scheduler's counters, in one row. Locking that row is the scheduler lock.

    `epoch` rises with each new leader, `next_number` is the next job id, `settings_version` changes
    with any setting, and `listening_at` is the leader's heartbeat. See db/locking.py.
    """

    epoch = models.PositiveBigIntegerField(default=0)
    next_number = models.PositiveBigIntegerField(default=1)
    submitted_tasks = models.PositiveBigIntegerField(default=0, db_default=0, help_text="Ever.")
    settings_version = models.CharField(max_length=16, default=random_key)
    listening_at = models.DateTimeField(null=True)

    class Meta:
        db_table = "scheduling_turn"  # The name that backups and older controllers know.

    def __str__(self) -> str:
        return f"epoch {self.epoch}"


class SettingsChange(models.Model):
    """What one version of the settings changed. See config/settings_log.py."""

    previous = models.CharField(max_length=16)
    version = models.CharField(max_length=16)
    part = models.CharField(max_length=16)
    ids = models.JSONField(default=list)

    def __str__(self) -> str:
        return f"{self.part} in version {self.version}"
