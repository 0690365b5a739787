"""A request's failure, as OpenAI reports one."""

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MAX_SHOWN_CHARS = 60


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def describe(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unexpected(error: Exception) -> ApiError:
    return ApiError(500, f"smol failed unexpectedly ({type(error).__name__}: {error}). Please report this.")


def shortened(text: str) -> str:
    """A client's words, fit to be quoted in an error."""
    return text[:_MAX_SHOWN_CHARS].encode(errors="replace").decode() + "..." * (len(text) > _MAX_SHOWN_CHARS)
