"""Writes a step's rows to a cache, and reads the cache back as `[batch, keys, width]`."""

import torch

from tests.generated.program import IN_PLACE, PAGE, PAGED


def cached_parts(p, t, new, also_returned):
    """The latents, and the rope keys."""
    if p.buffers == "two":
        latent, rope = new.split([p.latent, p.rope], -1)
        latent = cached(p, t, t["latents"], latent, also_returned)
        return latent, cached(p, t, t["ropes"], rope, also_returned) if p.rope else None
    rows = cached(p, t, t["rows"], new, also_returned)
    if p.buffers == "rope first":
        return rows[..., p.rope :], rows[..., : p.rope]
    return rows.split([p.latent, p.rope], -1)


def cached(p, t, buffer, new, also_returned):
    if p.write == "no cache":
        return new
    if p.write in PAGED:
        rows = _paged(p, t, buffer, new)
    else:
        rows = buffer.transpose(0, 1) if p.layout == "sbd" else buffer[:, 0] if p.layout == "b1sd" else buffer
        earlier = rows.clone() if p.miss == "write after read" else None
        if p.write in IN_PLACE:
            _write(p, t["positions"], rows, _after_moving(p, rows, new))
        else:
            rows = torch.cat([rows, new], 1) if p.write == "cat" else rows.index_copy(1, t["positions"], new)
            also_returned.append(rows)
        if earlier is not None and p.write != "cat":
            rows = earlier
    return rows[:, : p.keys] if p.read == "live" else rows


def _write(p, positions, rows, new):
    if p.miss == "write accumulates":
        rows.index_add_(1, positions, new)
    elif p.miss == "write skips a column":
        rows[:, positions, 1:] = new[..., 1:]
    elif p.write == "slice":
        rows[:, p.start : p.start + p.queries] = new
    elif p.write == "narrow":
        rows.narrow(1, p.start, p.queries).copy_(new)
    elif p.write == "index_copy_":
        rows.index_copy_(1, positions, new)
    elif p.write == "index_put_":
        rows[:, positions] = new
    elif p.write == "by sequence":
        rows[torch.arange(p.batch)[:, None], positions.expand(p.batch, -1)] = new
    else:
        rows.scatter_(1, positions[None, :, None].expand_as(new), new)


def _after_moving(p, rows, new):
    """Moves rows within the cache, as a sliding window or a beam search does. Returns the rows still to be written."""

    def copied(part):
        if p.copy == "to":
            return part.to(part.dtype, copy=True)
        return part.clone() if p.copy == "clone" else part * 1 if p.copy == "times one" else torch.cat([part], 1)

    if p.moved == "right":
        rows[:, 1:] = copied(rows[:, :-1])
    elif p.moved == "left":
        rows[:, :-1] = copied(rows[:, 1:])
    elif p.moved == "sequences" and p.batch > 1:
        rows[1:] = copied(rows[:-1])
    elif p.moved == "new rows":
        return copied(rows.narrow(1, max(p.start - 1, 0), p.queries))
    return new


def _paged(p, t, pool, new):
    table, positions = t["table"], t["positions"]
    pages, offsets = table[:, positions // PAGE], positions % PAGE
    if p.write == "pages":
        pool[pages, offsets] = new
        return pool[table].flatten(1, 2)
    slots = pool.flatten(0, 1)
    slots.index_copy_(0, (pages * PAGE + offsets).flatten(), new.flatten(0, 1))
    return slots[(table[..., None] * PAGE + torch.arange(PAGE)).flatten(1)]
