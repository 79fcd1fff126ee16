"""The judge's result."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from yoloref.validation import Array


class Fault(NamedTuple):
    """A fault of the application. The field names are the keys of the JSON report.

    Attributes:
        kind: A short, stable identifier.
        cause: The explanation.
        picture: The name of the image that shows the fault best.
        pixels: The largest error of a box's edge in that image, in its pixels.
        input_pixels: The same error in the model's input pixels.
    """

    kind: str
    cause: str
    picture: str | None = None
    pixels: float | None = None
    input_pixels: float | None = None

    def __str__(self) -> str:
        location = f"; in {self.picture}" if self.picture else ""
        if self.pixels is not None:
            location += f" by {self.pixels:g} pixels, which is {self.input_pixels:g} of the input"
        return self.cause + location


@dataclass
class Verdict:
    """The faults, notes on what was not judged, and the rows (D, 6) judged in each image."""

    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rows: dict[str, Array] = field(default_factory=dict)

    def add_fault(self, fault: Fault) -> None:
        """Add `fault`, unless another stage has reported the same cause."""
        if all(fault.cause != other.cause for other in self.faults):
            self.faults.append(fault)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON report."""
        return {
            "verdict": "faulty" if self.faults else "verified",
            "faults": [fault._asdict() for fault in self.faults],
            "notes": self.notes,
        }

    def __str__(self) -> str:
        lines = [f"FAULT   {fault}" for fault in self.faults]
        lines += [f"note    {note}" for note in self.notes]
        return "\n".join([*lines, f"result  {self.to_json()['verdict']}"])
