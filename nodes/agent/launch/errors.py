"""The error of a launch that failed, and context managers that raise it for OS errors."""

from __future__ import annotations

from ..host import mounts
from ..protocol import Message


class LaunchError(Exception):
    """The job could not start. `facts` go into the `ended` report: see docs/agent-protocol.md."""

    def __init__(self, message: str, **facts: object) -> None:
        super().__init__(message)
        self.facts: Message = {"message": message, **facts}


class LaunchStep:
    """A block in which an OSError or ValueError becomes the error "cannot ACTION: REASON"."""

    def __init__(self, action: str, error_class: type[Exception] = LaunchError) -> None:
        self.action = action
        self.error_class = error_class

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, (OSError, ValueError)):
            reason = getattr(error, "strerror", None) or error
            raise self.error_class(f"cannot {self.action}: {reason}") from None


class PathStep(LaunchStep):
    """A `LaunchStep` that needs a path. If the node is at fault, the error has the fact `lacks`."""

    def __init__(self, action: str, path: str, kind: str = "directory") -> None:
        super().__init__(action)
        self.path = path
        self.kind = kind

    def __exit__(self, error_type: object, error: BaseException | None, trace: object) -> None:
        try:
            super().__exit__(error_type, error, trace)
        except LaunchError as failure:
            if isinstance(error, OSError) and mounts.is_node_at_fault(self.path):
                failure.facts["lacks"] = self.kind
            raise
