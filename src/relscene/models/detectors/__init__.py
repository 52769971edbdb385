"""Object detectors of the two-stage model."""
