"""What TensorBoard loads at every start, whatever its log directory holds: so the readers are imported late."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorboard.plugins import base_plugin
from werkzeug import Request, Response

from tb_plugin.assets import serve_asset

if TYPE_CHECKING:
    from tb_plugin.logdir import Logdir

_ROUTES = {
    "routes": ("runs", "run", "diff"),
    "chart_routes": ("timeline", "heatmap", "layer", "module", "tensor", "attention"),
    "dump_routes": ("dump", "dump_verdict", "dump_calls", "dump_call", "dump_tensor", "dump_compare"),
}
"""By module. Each is a function of the log directory and the request's parameters."""
_SEARCH_WAIT_SECONDS = 10


class TrainerMonPlugin(base_plugin.TBPlugin):
    plugin_name = "trainermon"

    def __init__(self, context: base_plugin.TBContext) -> None:
        # Empty under --logdir_spec, where a Path would stand for the working directory.
        is_local = context.logdir and "://" not in context.logdir
        self._root = Path(context.logdir).expanduser().absolute() if is_local else None
        self._has_runs = False
        self._search = threading.Thread()
        self._opening = threading.Lock()
        self._opened: Logdir | None = None

    def frontend_metadata(self) -> base_plugin.FrontendMetadata:
        # The page follows a running job by itself.
        return base_plugin.FrontendMetadata(
            es_module_path="/static/index.js", tab_name="TrainerMon", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Any]:
        handlers: dict[str, Callable[[Request], Response]] = {"/static/*": serve_asset}
        for module, routes in _ROUTES.items():
            handlers |= {f"/{route}": partial(self._serve, module, route) for route in routes}
        return {path: Request.application(handler) for path, handler in handlers.items()}

    def is_active(self) -> bool:
        """All of TensorBoard waits for this, so a slow search goes on in the background and a later call answers."""
        if self._root and not self._has_runs and not self._search.is_alive():
            search = threading.Thread(target=self._look_for_runs, name="trainermon-search", daemon=True)
            search.start()
            self._search = search
            search.join(_SEARCH_WAIT_SECONDS)
        return self._has_runs

    def _look_for_runs(self) -> None:
        self._has_runs = any(self._logdir.listing.fresh(None))

    @property
    def _logdir(self) -> Logdir:
        with self._opening:
            if self._opened is None:
                from tb_plugin.logdir import Logdir

                self._opened = Logdir(self._root)
            return self._opened

    def _serve(self, module: str, route: str, request: Request) -> Response:
        from tb_plugin.respond import respond

        return respond(getattr(import_module(f"tb_plugin.{module}"), route), self._logdir, request)
