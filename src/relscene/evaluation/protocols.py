"""The named tasks and protocols, and the settings that determine a score."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from relscene.errors import UsageError

KS = (20, 50, 100)
RESAMPLES = 1_000
MATCH_IOU = 0.5
MERGE_IOU = 0.7
DISPLAY_THRESHOLD = 0.2  # for predictions that come without a model
AP_DEPTH = 100  # triplets per image, or boxes per label and image, that count toward AP
MAX_K = 1_000
MAX_RESAMPLES = 100_000


@dataclass(frozen=True)
class Task:
    """The inputs that the model receives, and which boxes a match compares."""

    name: str
    title: str
    provides_boxes: bool = False
    provides_labels: bool = False
    provides_pairs: bool = False
    union_box: bool = False


@dataclass(frozen=True)
class Protocol:
    """How predictions are matched to the ground truth, and how recall is averaged."""

    name: str
    summary: str
    one_to_one: bool = False
    pooled: bool = False
    predicates_per_pair: int = 1
    score_threshold: float = float("-inf")
    weighted_ap: bool = False


TASKS = {
    task.name: task
    for task in (
        Task("sgdet", "SGDet"),
        Task("sgcls", "SGCls", provides_boxes=True),
        Task("predcls", "PredCls", provides_boxes=True, provides_labels=True),
        Task("phrase", "Phrase detection", union_box=True),
        Task(
            "predicate",
            "Predicate detection",
            provides_boxes=True,
            provides_labels=True,
            provides_pairs=True,
        ),
    )
}

PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("vg", "many-to-many matches, recall averaged over images"),
        Protocol(
            "vrd", "one-to-one matches, recall pooled over images", one_to_one=True, pooled=True
        ),
        Protocol(
            "open-images",
            "many-to-many matches, recall pooled over images, weighted AP",
            pooled=True,
            predicates_per_pair=2,
            score_threshold=1e-5,
            weighted_ap=True,
        ),
    )
}


@dataclass(frozen=True)
class Settings:
    """All parameters, other than the data, that determine a report's metrics."""

    task: Task
    protocol: Protocol
    ks: tuple[int, ...]
    merge_duplicates: bool
    resamples: int
    seed: int

    @property
    def title(self) -> str:
        """The task's name in the protocol's papers."""
        is_vrd_detection = (self.protocol.name, self.task.name) == ("vrd", "sgdet")
        return "Relationship detection (SGDet)" if is_vrd_detection else self.task.title

    @property
    def depth(self) -> int:
        """The largest number of ranked triplets that any metric uses."""
        return max(*self.ks, AP_DEPTH)


def get_by_name[T](kind: str, name: str, choices: Mapping[str, T]) -> T:
    """Return the task or protocol called ``name``, ignoring case."""
    name = name.lower()
    if name not in choices:
        raise UsageError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")
    return choices[name]


def check_threshold(threshold: float) -> None:
    """Refuse a display threshold that is not a finite number. A file's scores have any range."""
    if not math.isfinite(threshold):
        raise UsageError(f"threshold must be a finite number, not {threshold}")


def build_settings(
    task: str, protocol: str, ks: Iterable[int], resamples: int, seed: int, *, merge: bool
) -> Settings:
    """Validate the user's options and return them as ``Settings``."""
    selected_task, k_values = get_by_name("task", task, TASKS), set(ks)
    selected_protocol = get_by_name("protocol", protocol, PROTOCOLS)
    if not k_values or not all(1 <= k <= MAX_K and k == int(k) for k in k_values):
        raise UsageError(f"each K must be an integer from 1 to {MAX_K:,}, not {sorted(k_values)}")
    if resamples != 0 and not 100 <= resamples <= MAX_RESAMPLES:
        raise UsageError(
            f"resamples must be from 100 to {MAX_RESAMPLES:,}, or 0 for no intervals, "
            f"not {resamples}"
        )
    if seed < 0:
        raise UsageError(f"the seed must be 0 or more, not {seed}")
    if selected_protocol.weighted_ap:
        if selected_task.union_box:
            raise UsageError("the open-images protocol scores phrases as wmAP_phr; use task sgdet")
        k_values.add(50)  # the Open Images score requires R@50
    return Settings(
        selected_task, selected_protocol, tuple(sorted(map(int, k_values))), merge, resamples, seed
    )
