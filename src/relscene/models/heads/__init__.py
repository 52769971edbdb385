"""Relation heads over any detector: FREQ, Neural Motifs and EASG."""
