"""Reads Hopper machine code for a race that a run on the card shows only now and then."""

import re
import subprocess
import tempfile

import triton

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d+ )?(\S+) ?(.*?) ?;")


def disassemble(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.kernel)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def overwritten_operands(sass):
    """The instructions that write a register which an asynchronous product may still be reading, on any path."""
    code = {int(at, 16): (guard, name, rest.split(", ")) for at, guard, name, rest in INSTRUCTION.findall(sass)}
    # A state is an address, and the registers of each group of products under way. The last group is still open.
    todo, seen, found = [(0, (frozenset(),))], set(), set()
    while todo:
        if (state := todo.pop()) in seen or state[0] not in code:
            continue
        seen.add(state)
        at, groups = state
        guard, name, operands = code[at]
        if "GMMA" in name:
            groups = (*groups[:-1], groups[-1] | registers(operands[1], 4))
            groups = (*groups, frozenset())[-8:] if "gsb0" in operands else groups
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands[1], 16) :]
        elif registers(operands[0], 4 if ".128" in name else 2 if ".64" in name else 1) & frozenset().union(*groups):
            found.add(f"{at:#x} {name} {operands[0]}")
        if name.startswith("BRA"):
            todo.append((int(operands[-1], 16), groups))
        if guard or len(operands) > 1 or not name.startswith(("BRA", "EXIT")):
            todo.append((at + 16, groups))
    return sorted(found)


def registers(operand, count):
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())
