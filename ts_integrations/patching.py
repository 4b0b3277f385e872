"""What the doors that patch their frameworks have in common."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

_done: set[tuple[object, str]] = set()


def around(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Make the method call ``wrapper(original, *args, **kwargs)``. A second call changes nothing."""
    if (owner, name) in _done:
        return
    found = inspect.getattr_static(owner, name)
    is_decorated = isinstance(found, classmethod | staticmethod)
    original = found.__func__ if is_decorated else found

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, type(found)(method) if is_decorated else method)
    _done.add((owner, name))


def rebind(wrapper: Any) -> None:
    """An AcceleratedOptimizer keeps the step that its optimizer had before that was converted."""
    wrapper.__init__(wrapper.optimizer, device_placement=False, scaler=wrapper.scaler)
