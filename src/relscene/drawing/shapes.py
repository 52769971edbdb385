"""2D shapes in pixel coordinates, with y pointing down."""

from typing import NamedTuple

Point = tuple[float, float]
Size = tuple[int, int]


class Rect(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_corner(cls, left: float, top: float, size: Size) -> Rect:
        return cls(left, top, left + size[0], top + size[1])

    @classmethod
    def from_center(cls, x: float, y: float, size: Size) -> Rect:
        return cls.from_corner(x - size[0] / 2, y - size[1] / 2, size)

    @property
    def center(self) -> Point:
        return (self.left + self.right) / 2, (self.top + self.bottom) / 2

    def expand_by(self, margin: float) -> Rect:
        return Rect(
            self.left - margin, self.top - margin, self.right + margin, self.bottom + margin
        )

    def clamp_point(self, point: Point) -> Point:
        """Return the point of this rectangle that is closest to ``point``."""
        x, y = point
        return min(max(x, self.left), self.right), min(max(y, self.top), self.bottom)
