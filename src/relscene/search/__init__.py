"""Image retrieval by embeddings and scene graphs.

``index`` is the public interface. ``indexer`` computes changes and ``evidence``, which ``writer``
stores through ``graph_storage``, ``embeddings``, ``postings`` and ``vector_index`` in a
``database``. ``query_engine`` builds a ``query_plan`` from ``term_weights``. ``retrieval`` ranks
graphs exactly and ``reranking`` ranks images with embeddings, both through ``pattern_join`` and
``conditions``. ``match_selection`` and ``hits`` make the results.
"""

from relscene.search.hits import Hit, draw_hits
from relscene.search.index import SearchIndex
from relscene.search.writer import Changes

__all__ = ["Changes", "Hit", "SearchIndex", "draw_hits"]
