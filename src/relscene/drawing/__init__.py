"""Visualizations of scene graphs.

``legend`` selects what is shown. ``label_placement``, ``layered_layout`` and ``diagram`` compute
the geometry. ``rendering`` draws it on a Pillow ``canvas`` or as ``svg``.
"""
