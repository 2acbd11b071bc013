"""Lets each of Inductor's kernels start while the one before it runs, as ours do.

Inductor's own option waits only before accesses that clash with the previous node. That is not enough in a chain of
such launches, or after an op with several results.
"""

import re

from ..kernels.source import RELEASE, WAIT

_HEAD = re.compile(r"^\)\n@triton\.jit\ndef .*\):\n", re.MULTILINE)
_OFF, _ON = "'launch_pdl': False", "'launch_pdl': True"


def overlapped(source: str) -> str:
    """The kernel first waits for the one before it. Source of another shape is left to start in its turn."""
    heads = _HEAD.findall(source)
    if len(heads) != 1 or source.count(_OFF) + source.count(_ON) != 1:
        return source
    return source.replace(_OFF, _ON).replace(heads[0], f"{heads[0]}{RELEASE}\n{WAIT}\n")
