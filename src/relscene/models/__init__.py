"""The models. Networks import torch; the NumPy steps between their pieces do not."""
