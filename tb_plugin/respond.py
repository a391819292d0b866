"""Turns a route's answer into HTTP: 200 with its JSON, 202 with the progress, or 400 with the reason."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from tensorboard.backend.http_util import Respond
from werkzeug import Request, Response

from dumps_to_tb.task import Pending
from monitor.messages import InputError
from tb_plugin.logdir import Logdir
from tb_plugin.parameters import Parameters

Json = dict[str, Any]


def respond(route: Callable[[Logdir, Parameters], Json], logdir: Logdir, request: Request) -> Response:
    try:
        answer, code = route(logdir, Parameters(request.args)), 200
    except Pending as pending:
        answer, code = pending.progress._asdict(), 202
    except InputError as error:
        answer, code = {"error": str(error)}, 400
    return Respond(request, json.dumps(answer, allow_nan=False, separators=(",", ":")), "application/json", code=code)
