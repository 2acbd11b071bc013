"""Where in the model's source a node came from."""

import re
from typing import NamedTuple

from torch import fx

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)\n?(?: {4}(.*))?')


class Source(NamedTuple):
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def source_of(node: fx.Node) -> Source | None:
    """The innermost line in the file of the module that was running, rather than in a helper library."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return None
    model_file = next((file for file, _, function, _ in reversed(frames) if function == "forward"), frames[-1][0])
    file, line, _, code = next(frame for frame in reversed(frames) if frame[0] == model_file)
    return Source(file, int(line), code.strip())
