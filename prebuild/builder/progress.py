"""How a build tells people what it is doing. The default says nothing."""

from .plan import Plan


class Progress:
    def note(self, message: str) -> None:
        """Something that the user should know of."""

    def planned(self, plan: Plan) -> None:
        """The plan, before any of it is carried out."""

    def step(self, done: int, total: int, label: str) -> None:
        """A compile or a link has ended."""
