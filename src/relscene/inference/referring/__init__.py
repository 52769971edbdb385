"""Referring: finding the objects of one image that a query describes.

An open-vocabulary model verifies whole descriptions. The other models match one triplet.
"""

DEFAULT_TOP = 5
DEFAULT_THRESHOLD = 0.1  # of the models that match triplets
IMAGE_CACHE_SIZE = 4
