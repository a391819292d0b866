"""The page's files, and plotly.js from the installed `plotly` package."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from tensorboard.backend.http_util import Respond
from werkzeug import Request, Response

_PLOTLY = "plotly.min.js"
_PLOTLY_CACHE_SECONDS = 24 * 3600
_TYPES = {".js": "text/javascript", ".css": "text/css"}


def serve_asset(request: Request) -> Response:
    """The request picks among known files; it never becomes part of a path."""
    name = request.path.partition("/static/")[2]
    path = _assets().get(name)
    if path is None:
        return Respond(request, "Not found", "text/plain", code=404)
    expires = _PLOTLY_CACHE_SECONDS if name == _PLOTLY else 0
    return Respond(request, path.read_bytes(), _TYPES[path.suffix], expires=expires)


def _assets() -> dict[str, Path]:
    paths = list(Path(__file__).with_name("static").iterdir())
    plotly = importlib.util.find_spec("plotly")  # without importing it
    if plotly and plotly.origin:
        paths.append(Path(plotly.origin).parent / "package_data" / _PLOTLY)
    return {path.name: path for path in paths if path.suffix in _TYPES and path.is_file()}
