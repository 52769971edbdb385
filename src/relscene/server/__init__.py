"""The HTTP service and its web page. Requires the ``serve`` extra.

``app`` mounts ``api_routes`` and ``page_routes`` behind the checks of ``security``. The routes
share one ``service``, which holds the ``model_registry``, each ``request_queue``, the
``image_collection`` and the saved ``corrections``. ``schemas`` defines the request and response
bodies, and ``sockets`` runs the application.

``labeling_routes`` call the ``labeling_service``, which combines a directory's ``labeling_session``
and its ``progress_log`` with the ``draft_predictor``.
"""

from relscene.server.app import create_app
from relscene.server.settings import Settings

__all__ = ["Settings", "create_app"]
