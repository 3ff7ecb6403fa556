"""A job's datasets, as a checkpoint records them. They are read before any weights load."""

from mm.config.values import Shape
from mm.data.changes import Changes


class Data:
    fingerprint: str
    held_out_fingerprint = ""
    shape: Shape = (1, 1, 1)

    def changes_since(self, fingerprint: str) -> Changes | None:
        """Collective. If the data turns out to be that one after all, it takes its fingerprint."""
        return None

    def record(self) -> None:
        """Leave in the run folder what `changes_since` needs. On the main rank."""

    def summary(self) -> str:
        """What to add to the job's last message."""
        return ""
