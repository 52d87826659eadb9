from scheduling.models.jobs import Attempt, Dependency, Event, Job, Payload, Task
from scheduling.models.messages import Inbox, Mail
from scheduling.models.people import LoginLink, Profile, Token
from scheduling.models.projects import Allocation, Membership, Project
from scheduling.models.queues import ParallelEnvironment, Queue, Route
from scheduling.models.site import Resource, Site, Turn

__all__ = [
    "Allocation",
    "Attempt",
    "Dependency",
    "Event",
    "Inbox",
    "Job",
    "LoginLink",
    "Mail",
    "Membership",
    "ParallelEnvironment",
    "Payload",
    "Profile",
    "Project",
    "Queue",
    "Resource",
    "Route",
    "Site",
    "Task",
    "Token",
    "Turn",
]
