"""A parsed query, and the report of how it was interpreted."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

type Position = Literal["left", "right", "top", "bottom", "center", "foreground", "background"]
type Size = Literal["largest", "smallest", "large", "small"]


class Entity(NamedTuple):
    """One noun phrase. Distinct entities denote distinct objects."""

    name: str | None  # a singular noun in the query's own word; None is a wildcard
    attributes: tuple[str, ...] = ()
    position: Position | None = None
    size: Size | None = None
    min_count: int = 1  # 2 for "two dogs"; 1 for "dogs"
    is_negated: bool = False  # the image has no such object: "a street with no cars"
    negated_attributes: tuple[str, ...] = ()


class Constraint(NamedTuple):
    """A relation that must hold. ``subject`` and ``object`` index the entities."""

    subject: int
    predicate: str | None  # "riding", "sitting on", "under"; None is a wildcard
    object: int | None  # None for an action without an object: "people surfing"
    is_negated: bool = False  # its object then need not exist: "worker without a helmet"


class Description(NamedTuple):
    """What a query states. The first entity is the one that it refers to."""

    text: str
    entities: tuple[Entity, ...]
    constraints: tuple[Constraint, ...] = ()
    ignored_words: tuple[str, ...] = ()  # content words that no field represents


@dataclass(frozen=True)
class QueryReport:
    """How a query was interpreted."""

    interpretation: str  # the description in a normal form
    substitutions: dict[str, list[str]] = field(default_factory=dict)  # word -> names used for it
    unknown_words: tuple[str, ...] = ()  # words that the model cannot judge
    ignored_words: tuple[str, ...] = ()

    def to_record(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        return asdict(self)

    def __str__(self) -> str:
        parts = [f"Read as: {self.interpretation}"]
        parts += [f'"{word}" as {", ".join(names)}' for word, names in self.substitutions.items()]
        for title, words in (("cannot judge", self.unknown_words), ("ignored", self.ignored_words)):
            if words:
                parts.append(f"{title}: {', '.join(words)}")
        return "; ".join(parts)


class QueryResults[Item](list[Item]):
    """The results of a query, best first. If empty with no ``report.unknown_words``, the thing is
    not there.
    """

    def __init__(self, items: Iterable[Item], report: QueryReport) -> None:
        super().__init__(items)
        self.report = report
