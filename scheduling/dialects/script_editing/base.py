"""The base class of the three writers, which turn changed fields into directives."""

import abc
from collections.abc import Collection
from typing import ClassVar

from scheduling.core import gpu_types, units
from scheduling.core.jobspec import JobSpec
from scheduling.dialects import job_fields
from scheduling.dialects.script_editing.fields import ScriptFields, SiteNames
from scheduling.dialects.script_editing.header import Header, HeaderOption

SIZE_FIELDS = frozenset(("nodes", "tasks", "cores"))
# Fairway's own options, which are the same in every dialect.
_FAIRWAY_OPTIONS = {
    "requirements": "--requirements",
    "checkpoint_every": "--checkpoint-every",
    "harvest": "--harvest",
    "container": "--container",
}
# The parts of a list such as `-l a=1,b=2`: each part's name, and the part as it is written.
NamedParts = list[tuple[str, str]]


def memory_share(memory: int | None, parts: int) -> str:
    """Return one of so many equal parts of an amount of memory, rounded up to a whole MB."""
    return units.format_exact_size(-(-memory // (parts * units.MB)) * units.MB) if memory else ""


class Writer(abc.ABC):
    """Writes fields into a script's header, in one dialect.

    `spec` is what the header asked for before the change, and `wanted` is what it should ask for.
    """

    simple_options: ClassVar[dict[str, str]]  # The fields whose value is simply one option's value.

    def __init__(
        self, header: Header, spec: JobSpec, wanted: ScriptFields, site_names: SiteNames
    ) -> None:
        self.header = header
        self.spec = spec
        self.wanted = wanted
        self.site_names = site_names

    def write(self, changed: Collection[str]) -> None:
        """Write the fields that are named in `changed`."""
        checkpoints = {"checkpoint", "checkpoint_every"}
        if checkpoints & set(changed) and self.header.texts("c", "ckpt"):  # Each sets both.
            changed = checkpoints.union(changed)
        if "gpus" in changed and not self.wanted.gpus and self.wanted.gpu_type:
            self.wanted.gpu_type = ""
            changed = {*changed, "gpu_type"}
        for name, option in (self.simple_options | _FAIRWAY_OPTIONS).items():
            if name in changed:
                value = getattr(self.wanted, name)
                self.header.put(option, value is True or job_fields.show(name, value))
        if "checkpoint" in changed:
            self.header.put("--checkpoint", self.wanted.checkpoint, "c", "ckpt")
        self._write_other_fields(set(changed))

    @abc.abstractmethod
    def _write_other_fields(self, changed: set[str]) -> None:
        """Write the changed fields that are not in `simple_options`."""

    @staticmethod
    @abc.abstractmethod
    def dependencies(header: Header) -> str:
        """Return the header's dependencies in the form's syntax, such as afterok:1:2."""

    def _write_gpu_type(self) -> None:
        """Write the type of GPU in `-l`, under the name that the script has for it."""
        names = gpu_types.RESOURCE_NAMES
        used = [*self.spec.chunks[0].resources, *self.spec.job_resources]
        name = next((name for name in used if name in names), names[0])
        self.put_part("-l", self.wanted.gpu_type and f"{name}={self.wanted.gpu_type}", *names)

    def _split_parts(self, key: str, text: str) -> NamedParts:
        """Split the value of the option `key` into its named parts."""
        names = ((part.partition("=")[0].strip().lower(), part) for part in text.split(","))
        return [(self.site_names.aliases.get(name, name), part) for name, part in names if part]

    def parts(self, key: str, *names: str) -> NamedParts:
        """Return the parts with any of these names, from every use of the option `key`."""
        every = (pair for text in self.header.texts(key) for pair in self._split_parts(key, text))
        return [(name, part) for name, part in every if name in names]

    def put_part(self, option: str, part: str, *names: str) -> None:
        """Replace the first part that has any of `names` with `part`, and remove the others.

        An empty `part` only removes. If there is nothing to replace, a directive is added.
        """
        key = option.lstrip("-")
        unwritten = part

        def change(item: HeaderOption) -> HeaderOption | None:
            nonlocal unwritten
            pairs = self._split_parts(key, item.text)
            if not any(name in names for name, _ in pairs):
                return item
            kept = []
            for name, old in pairs:
                if name in names:
                    kept.append(unwritten)
                    unwritten = ""
                else:
                    kept.append(old)
            return item._replace(text=",".join(filter(None, kept))) if any(kept) else None

        self.header.edit((key,), change)
        if unwritten:
            self.header.add(option, part)
