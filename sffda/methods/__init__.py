"""The objectives that a Trainer can run, by name. Importing this package does not import torch."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from sffda.methods.dssg_config import DSSGConfig
from sffda.options import Options

if TYPE_CHECKING:
    from sffda.methods.base import Method


@dataclass(frozen=True)
class Entry:
    """A method's class, its options, and the option values that its name stands for."""

    location: str
    options: type[Options]
    preset: dict[str, Any] = field(default_factory=dict)

    def build(self, **options: Any) -> "Method":
        return resolve_name(self.location)(**options | self.preset)


METHODS = {
    "dssg": Entry("sffda.methods.dssg:DSSG", DSSGConfig, {"anchors": "live"}),
    "dssg-pac": Entry("sffda.methods.dssg:DSSG", DSSGConfig, {"anchors": "pac"}),
}
