"""The interactive viewer, as one HTML file or in a notebook. The server's page is built on it.

``view_model`` names, colors and lays out a graph, ``previews`` downscales its image, and ``page``
bundles both with the scripts and styles in ``static``.
"""

from relscene.viewer.page import MAX_IMAGES, View, as_html, view

__all__ = ["MAX_IMAGES", "View", "as_html", "view"]
