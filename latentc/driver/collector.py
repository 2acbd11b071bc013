"""Has Python collect garbage less often while it compiles. Each full collection walks all of torch and transformers."""

import contextlib
import gc
from collections.abc import Iterator

_SELDOM = (100_000, 20, 100)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    usual = gc.get_threshold()
    # A threshold of 0 turns collection off. Within another such block, of any thread, that one restores it.
    if not 0 < usual[0] < _SELDOM[0]:
        yield
        return
    gc.set_threshold(*_SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
