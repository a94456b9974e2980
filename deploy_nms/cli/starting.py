"""What makes the short commands start sooner."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_cycle_collection() -> Iterator[None]:
    """Modules and graphs last as long as the command, so searching them for garbage is in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Python would search them again on its way out.
        gc.enable()
