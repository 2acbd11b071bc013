"""The error for a model that cannot be used."""

import contextlib
import textwrap
from collections.abc import Iterator


class ModelError(ValueError):
    """The model cannot be read, built or run. The message is one line."""


@contextlib.contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Whatever a library raises inside becomes one line."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        words = textwrap.shorten(str(error).strip().split("\n\n")[0], 300)
        raise ModelError(f"{what}: {type(error).__name__}: {words}") from error
