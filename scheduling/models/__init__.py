"""The database tables of the scheduler. Import the models from this package."""

from scheduling.models.announcements import Announcement
from scheduling.models.attempts import Attempt, Event, Samples
from scheduling.models.dependencies import Dependency, EarlierEnd
from scheduling.models.imports import ImportedJob, ImportedRecord
from scheduling.models.jobs import Job, Payload, Task
from scheduling.models.ledger import Charge, Usage
from scheduling.models.limits import Limit, Reservation
from scheduling.models.messages import ForecastCache, Inbox, Mail
from scheduling.models.people import LoginLink, Preferences, Profile, Token
from scheduling.models.projects import Allocation, Membership, Project
from scheduling.models.qos import Qos
from scheduling.models.queues import ParallelEnvironment, Queue, Route
from scheduling.models.reports import Capacity, DailyRollup, Replay, RollupCursor
from scheduling.models.requests import AllocationNotice, AllocationRequest
from scheduling.models.sent_forms import SentForm
from scheduling.models.site import Resource, SchedulerState, SettingsChange, Site
from scheduling.models.steps import Step
from scheduling.models.templates import Template

__all__ = [
    "Allocation",
    "AllocationNotice",
    "AllocationRequest",
    "Announcement",
    "Attempt",
    "Capacity",
    "Charge",
    "DailyRollup",
    "Dependency",
    "EarlierEnd",
    "Event",
    "ForecastCache",
    "ImportedJob",
    "ImportedRecord",
    "Inbox",
    "Job",
    "Limit",
    "LoginLink",
    "Mail",
    "Membership",
    "ParallelEnvironment",
    "Payload",
    "Preferences",
    "Profile",
    "Project",
    "Qos",
    "Queue",
    "Replay",
    "Reservation",
    "Resource",
    "RollupCursor",
    "Route",
    "Samples",
    "SchedulerState",
    "SentForm",
    "SettingsChange",
    "Site",
    "Step",
    "Task",
    "Template",
    "Token",
    "Usage",
]
