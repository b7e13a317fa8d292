"""The page's server. It listens on loopback alone, and every address starts with a secret token."""

import io
import logging
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from flask import Blueprint, Flask, Response, abort, request
from PIL import Image
from pydantic import BaseModel, Field, ValidationError
from werkzeug.serving import BaseWSGIServer, make_server

from sffda.data.images import decode
from sffda.data.storage import UnreadableImage
from sffda.data.target import KEY
from sffda.errors import UserError
from sffda.reviewing.session import Session
from sffda.reviewing.views import Json

HOST = "127.0.0.1"
PAGE_SIZE = 60
SIDES = {"small": 360, "large": 1200}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class _Labelling(BaseModel):
    ids: list[int] = Field(min_length=1)
    name: str
    check: bool = False


class _Learning(BaseModel):
    skipped: list[int] = []


class _Wording(BaseModel):
    name: str
    prompt: str
    is_new: bool


@contextmanager
def listening(session: Session, port: int = 0) -> Iterator[tuple[BaseWSGIServer, str]]:
    """A server that has its port, and the page's address."""
    token = secrets.token_urlsafe(24)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # It would print the token with every request.
    with socket.create_server((HOST, port)) as bound:
        server = make_server(HOST, port, create_app(session, token), threaded=True, fd=bound.fileno())
        try:
            yield server, f"http://{HOST}:{bound.getsockname()[1]}/{token}/"
        finally:
            server.server_close()


def create_app(session: Session, token: str) -> Flask:
    app = Flask(__name__, static_url_path=f"/{token}/static")
    app.config.update(TRUSTED_HOSTS=[HOST, "localhost"], MAX_CONTENT_LENGTH=50_000_000)
    app.register_blueprint(_routes(session, app), url_prefix=f"/{token}")

    @app.before_request
    def refuse_other_sites() -> None:
        if request.origin not in (None, f"http://{request.host}"):
            abort(403)

    @app.after_request
    def secured(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    for kind in (UserError, ValidationError, OSError):
        app.register_error_handler(kind, lambda error: ({"error": str(error)}, 400))
    return app


def _routes(session: Session, app: Flask) -> Blueprint:
    routes = Blueprint("review", __name__)

    def known(row: int) -> int:
        return row if 0 <= row < len(session.target) else abort(404)

    @routes.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @routes.get("/image/<any(small, large):size>/<int:row>")
    def image(size: str, row: int) -> Response:
        stored = session.target.dataset[known(row)]
        try:
            picture = decode(stored["image"], SIDES[size] // 3, stored[KEY])
        except UnreadableImage:
            abort(404)
        picture.thumbnail((SIDES[size], SIDES[size]))
        jpeg = io.BytesIO()
        # The bare pixels carry no comment or other metadata.
        Image.frombytes("RGB", picture.size, picture.tobytes()).save(jpeg, "JPEG", quality=88)
        return Response(jpeg.getvalue(), mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=86400"})

    @routes.get("/state")
    def state() -> Json:
        return session.state()

    @routes.get("/gallery")
    def gallery() -> Json:
        start = max(request.args.get("start", 0, int), 0)
        typical_first = request.args.get("order") != "unusual"
        part = slice(start, start + PAGE_SIZE)
        found = session.view().gallery(request.args["name"], session.learner.points, typical_first, part)
        return found | {"page_size": PAGE_SIZE}

    @routes.get("/measured")
    def measured() -> Json:
        return {"text": session.measured()}

    @routes.get("/cluster")
    def cluster() -> list[int]:
        row = request.args.get("id", type=int)
        return session.cluster(request.args["name"], None if row is None else known(row))

    @routes.post("/label")
    def label() -> Json:
        given = _Labelling.model_validate(request.json)
        session.label(given.ids, given.name, given.check)
        return session.state()

    @routes.post("/class")
    def set_class() -> Json:
        session.set_class(**_Wording.model_validate(request.json).model_dump())
        return session.state()

    @routes.post("/undo")
    def undo() -> Json:
        session.undo()
        return session.state()

    @routes.post("/learn")
    def learn() -> Json:
        session.learn(_Learning.model_validate(request.json).skipped)
        return {}

    @routes.post("/save")
    def save() -> Json:
        return {"folder": str(session.save())}

    return routes
