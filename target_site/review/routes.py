"""The HTTP interface of a `ReviewSession`, and the viewer's static files."""

from http import HTTPStatus
from importlib.resources import files

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic_core import to_json

from shared.errors import InputError, SegbridgeError
from shared.io.file_names import escape_file_name
from target_site.review.catalog import NotFoundError
from target_site.review.session import ConflictError, Layer, ReviewSession, SaveRequest

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_ERROR_STATUSES: dict[type[Exception], HTTPStatus] = {
    NotFoundError: HTTPStatus.NOT_FOUND,
    ConflictError: HTTPStatus.CONFLICT,
    InputError: HTTPStatus.UNPROCESSABLE_ENTITY,
}


def create_app(session: ReviewSession, path_prefix: str) -> FastAPI:
    """Return the application. No route takes a file's path: a case has an ID, and a static file a key."""
    router = APIRouter(prefix=path_prefix)
    static_directory = files("target_site.review") / "static"
    static_files = {file.name: file for file in static_directory.iterdir()} | {
        "": static_directory / "index.html",
        "base.css": files("shared.html") / "base.css",
        "vendor/niivue.umd.js": static_directory / "vendor" / "niivue.umd.js",
    }

    @router.get("/api/cases")
    def list_cases() -> Response:
        return _encode_json(session.list_cases())

    @router.get("/api/problems")
    def list_problems() -> Response:
        return _encode_json(session.list_problems())

    @router.get("/api/cases/{case_id}")
    def open_case(case_id: str) -> Response:
        return _encode_json(session.open_case(case_id))

    @router.post("/api/cases/{case_id}/prefetch")
    def prefetch_case(case_id: str) -> Response:
        session.prefetch_case(case_id)
        return _encode_json({})

    @router.get("/api/cases/{case_id}/layers/{layer}")
    def prepare_layer(case_id: str, layer: Layer) -> Response:
        return _encode_json(session.prepare_layer(case_id, layer))

    @router.get("/api/cases/{case_id}/layers/{layer}/{axis}/{slice_index}")
    def read_slice(case_id: str, layer: Layer, axis: int, slice_index: int, channel: int = 0) -> Response:
        contents = session.read_slice(case_id, layer, axis, slice_index, channel)
        return Response(contents, media_type="application/octet-stream")

    @router.post("/api/cases/{case_id}/revisions")
    def save_revision(case_id: str, request: SaveRequest) -> Response:
        return _encode_json(session.save_revision(case_id, request))

    @router.get("/{key:path}")
    def read_static_file(key: str) -> Response:
        file = static_files.get(key)
        if file is None or not (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2])):
            raise NotFoundError("There is no such page.")
        return Response(file.read_bytes(), media_type=media_type)

    app = FastAPI(openapi_url=None)
    app.include_router(router)
    for error_type in (SegbridgeError, OSError, RequestValidationError):
        app.add_exception_handler(error_type, _describe_error)
    return app


def _encode_json(value: object) -> Response:
    return Response(to_json(value), media_type="application/json")


def _describe_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        details = error.errors()[0]
        error = InputError(f"The request is not valid: {'.'.join(map(str, details['loc']))}: {details['msg']}.")
    status = _ERROR_STATUSES.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR)
    return JSONResponse({"detail": escape_file_name(str(error))}, status)
