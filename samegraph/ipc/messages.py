"""The messages between the parent and a worker, and the proxy that turns method calls into them.

Both ends run the same samegraph, so messages are pickles. They may hold only built-in types and
samegraph's own, since the two Pythons need not share any other package.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_SHARED_MODULES = ("builtins", "copyreg", "samegraph")
_BUILTIN_BASES: tuple[type, ...] = (str, int, float, tuple, list, dict)


@dataclass(frozen=True)
class Request:
    """One call of a method of a worker's service."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    expected_seconds: float
    """How long the call is meant to take. The timeout starts after that."""

    def apply_to(self, service: object) -> Any:
        """Make the call on this service."""
        return getattr(service, self.method)(*self.args, **self.kwargs)


class Proxy:
    """Stands for a service in another process: calling a method passes a `Request` to `send`."""

    def __init__(self, send: Callable[[Request], Any], expected_seconds: float = 0) -> None:
        self._send, self._seconds = send, expected_seconds

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._send(Request(method, args, kwargs, self._seconds))


class _Pickler(pickle.Pickler):
    """Refuses objects of types that the other process may be unable to import."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) or type(value).__module__.partition(".")[0] in _SHARED_MODULES:
            return NotImplemented
        # Send a subclass of a built-in type, such as NumPy's float64, as that built-in type.
        for builtin in _BUILTIN_BASES:
            if isinstance(value, builtin):
                return builtin, (builtin(value),)
        raise TypeError(f"a {type(value).__name__} cannot be sent between processes")


def encode(message: object) -> bytes:
    """The message as bytes, for `pickle.loads` in any supported Python."""
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(message)
    return buffer.getvalue()
