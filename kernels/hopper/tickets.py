"""A warpgroup that plans ahead describes each block to those that compute, on a ticket in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..steps.arguments import Bounds
from ..steps.plan import Tiles
from ..steps.queries import Block, describe_block

# Every thread holds a whole ticket.
TICKET = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))


@gluon.jit
def write_ticket(block: Block, tiles: Tiles, more: gl.tensor) -> gl.tensor:
    flags = 4 * (block.query_count > 0).to(gl.int32) + 2 * tiles.whole.to(gl.int32) + more.to(gl.int32)
    fields = block.sequence, block.number, tiles.first_part, tiles.low, tiles.high, tiles.first, tiles.last, flags
    place = gl.arange(0, 8, TICKET)
    ticket = place
    for number in gl.static_range(8):
        ticket = gl.where(place == number, fields[number].to(gl.int32), ticket)
    return ticket


@gluon.jit
def read_ticket(spec: gl.constexpr, bounds: Bounds, ticket: gl.tensor) -> tuple:
    fields = ()
    for place in gl.static_range(8):
        fields += (gl.sum(gl.where(gl.arange(0, 8, TICKET) == place, ticket, 0), 0),)
    sequence, number, first_part, low, high, first, last, flags = fields
    block = describe_block(bounds, sequence.to(spec.index_type), number.to(spec.index_type), 0, flags & 4 != 0)
    return block, Tiles(low, high, first, last, flags & 2 != 0, first_part.to(spec.index_type)), flags & 1 != 0
