"""Motif mining: groups of triplets that co-occur far more often than independence predicts.

After Zellers et al. 2018, "Neural Motifs": a pair with enough count and lift is merged into one
element, and the search repeats. Here the thresholds scale with the data set, and the relations
paired per image are limited, which keeps the run time linear.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from relscene.datasets.frequency_baseline import Triplet

MAX_PAIRED_RELATIONS = 100

type _Multiset = tuple[int, ...]  # sorted triplet IDs, with repetitions


class MotifThresholds(NamedTuple):
    """The minimum co-occurrence count and lift for merging a pair."""

    min_image_count: int
    min_lift: float

    @classmethod
    def from_image_count(cls, image_count: int) -> MotifThresholds:
        """Return (50, 10) at Visual Genome's size, and lower thresholds for smaller data sets."""
        root = math.sqrt(image_count)
        return cls(min(max(round(root / 5), 5), 50), min(max(round(root / 2, 1), 2.0), 10.0))


class Motif(NamedTuple):
    """Sorted triplets, with repetitions, and the number of images that contain them all."""

    triplets: tuple[Triplet, ...]
    image_count: int


@dataclass(frozen=True)
class MotifStatistics:
    """The result of ``mine_motifs``."""

    thresholds: MotifThresholds
    image_count: int  # images with a relation
    truncated_image_count: int  # images with more than MAX_PAIRED_RELATIONS relations to pair
    motifs: list[Motif]  # most frequent first
    image_counts_by_length: dict[int, int]  # images that contain a motif of at least this length


def mine_motifs(
    triplets: Sequence[Triplet],
    images: Sequence[Sequence[int]],
    thresholds: MotifThresholds | None = None,
) -> MotifStatistics:
    """Find the motifs. Each image lists one index into ``triplets`` per relation."""
    images = [image for image in images if image]
    thresholds = thresholds or MotifThresholds.from_image_count(len(images))
    support = Counter(chain.from_iterable(map(set, images)))
    # A pair's lift is at most the image count divided by the support of either member.
    candidates = [
        index
        for index, count in support.items()
        if thresholds.min_image_count <= count <= len(images) / thresholds.min_lift
    ]
    candidates.sort(key=lambda index: (-support[index], triplets[index]))
    ids = {index: triplet_id for triplet_id, index in enumerate(candidates)}
    bags = [sorted(ids[index] for index in image if index in ids) for image in images]
    merger = _PairMerger(bags, [support[index] for index in candidates], thresholds)
    merger.merge_all()

    counts: dict[_Multiset, int] = {}
    max_lengths = [0] * len(bags)
    merged_elements = sorted(merger.elements[len(candidates) :], key=len)
    for element, image_indices in _find_containing_images(merged_elements, bags):
        counts[element] = len(image_indices)
        for image_index in image_indices:
            max_lengths[image_index] = len(element)
    # An element that occurs only inside the longer element it was merged into is not reported.
    subsumed = {child for child, parent in merger.merges if counts.get(child) == counts[parent]}
    motifs = [
        Motif(tuple(sorted(triplets[candidates[triplet_id]] for triplet_id in element)), count)
        for element, count in counts.items()
        if element not in subsumed
    ]
    motifs.sort(key=lambda motif: (-motif.image_count, -len(motif.triplets), motif.triplets))
    length_counts = Counter(max_lengths)
    counts_by_length = {
        min_length: sum(count for length, count in length_counts.items() if length >= min_length)
        for min_length in range(2, max(max_lengths, default=0) + 1)
    }
    truncated_count = sum(len(bag) > MAX_PAIRED_RELATIONS for bag in bags)
    return MotifStatistics(thresholds, len(images), truncated_count, motifs, counts_by_length)


def _find_containing_images(
    elements: Sequence[_Multiset], bags: Sequence[Sequence[int]]
) -> Iterator[tuple[_Multiset, set[int]]]:
    """Yield every image that contains each element, even if another merge consumed its triplets."""
    postings: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    for image_index, bag in enumerate(bags):
        for key in _enumerate_occurrences(bag):
            postings[key].add(image_index)
    for element in elements:
        image_sets = sorted((postings[key] for key in _enumerate_occurrences(element)), key=len)
        yield element, set.intersection(*image_sets)


def _enumerate_occurrences(sorted_ids: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield each ID with the number of its earlier occurrences."""
    occurrence = 0
    for index, triplet_id in enumerate(sorted_ids):
        occurrence = occurrence + 1 if index and sorted_ids[index - 1] == triplet_id else 0
        yield triplet_id, occurrence


class _PairMerger:
    """Images as bags of element IDs. An element is a triplet, or two merged elements."""

    def __init__(
        self, bags: Sequence[Sequence[int]], support: Sequence[int], thresholds: MotifThresholds
    ) -> None:
        self.elements: list[_Multiset] = [(triplet_id,) for triplet_id in range(len(support))]
        self.merges: list[tuple[_Multiset, _Multiset]] = []  # child, parent
        self._element_ids: dict[_Multiset, int] = {}
        self._thresholds = thresholds
        # Support before any merge consumed the element; the remainder would overstate the lift.
        self._support = list(support)
        self._bags = [dict(Counter(bag[:MAX_PAIRED_RELATIONS])) for bag in bags]
        self._postings: list[set[int]] = [set() for _ in support]
        for image_index, bag in enumerate(self._bags):
            for element_id in bag:
                self._postings[element_id].add(image_index)

    def merge_all(self) -> None:
        """Merge in rounds, most frequent pair first. Only a new element can form a new pair."""
        new_ids = set(range(len(self.elements)))
        while new_ids:
            pairs = sorted(pair for a in new_ids for pair in self._find_pairs(a, new_ids))
            new_ids = set()
            for _, a, b in pairs:
                # Earlier merges of this round may have consumed either element.
                remaining_count = min(len(self._postings[a]), len(self._postings[b]))
                if remaining_count >= self._thresholds.min_image_count:
                    image_indices = self._find_shared_images(a, b)
                    if self._meets_thresholds(a, b, len(image_indices)):
                        new_ids.add(self._merge_pair(a, b, image_indices))

    def _find_pairs(self, a: int, new_ids: set[int]) -> Iterator[tuple[int, int, int]]:
        """Yield (-count, a, b) for each pair that meets the thresholds, without a pair matrix."""
        counts = Counter(chain.from_iterable(self._bags[index] for index in self._postings[a]))
        counts[a] = len(self._find_shared_images(a, a))
        for b, count in counts.items():
            if (a <= b or b not in new_ids) and self._meets_thresholds(a, b, count):
                yield -count, a, b

    def _find_shared_images(self, a: int, b: int) -> set[int]:
        if a == b:
            return {index for index in self._postings[a] if self._bags[index][a] > 1}
        return self._postings[a] & self._postings[b]

    def _meets_thresholds(self, a: int, b: int, count: int) -> bool:
        min_count, min_lift = self._thresholds
        support_product = self._support[a] * self._support[b]
        return count >= min_count and count * len(self._bags) >= min_lift * support_product

    def _merge_pair(self, a: int, b: int, image_indices: set[int]) -> int:
        element = tuple(sorted(self.elements[a] + self.elements[b]))
        merged_id = self._element_ids.setdefault(element, len(self.elements))
        if merged_id == len(self.elements):
            self.elements.append(element)
            self._support.append(0)
            self._postings.append(set())
        self.merges += [(self.elements[a], element), (self.elements[b], element)]
        self._support[merged_id] += len(image_indices - self._postings[merged_id])
        self._postings[merged_id] |= image_indices
        for image_index in image_indices:
            bag = self._bags[image_index]
            count = bag[a] // 2 if a == b else min(bag[a], bag[b])
            bag[merged_id] = bag.get(merged_id, 0) + count
            for element_id in (a, b):
                bag[element_id] -= count
                if not bag[element_id]:
                    del bag[element_id]
                    self._postings[element_id].remove(image_index)
        return merged_id
