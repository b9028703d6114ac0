"""The loops of a generated kernel that works through its output in strips of consecutive pixels.

A strip may span rows and images. One block of filters is applied to every tile of a strip before
the next block, so its weights stay in cache.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from dusknet.kernels.cpu.codegen import INT, Code, Value, divide_up
from dusknet.kernels.cpu.conv_job import Pixel, emit_prefetches
from dusknet.kernels.cpu.jobs import find_address

MAX_PIXELS = 144
_ADDRESSES = ir.VectorType(INT, 8)
_BUFFERS = "windows", *Pixel._fields
_TABLE_BYTES = 8 * (MAX_PIXELS + _ADDRESSES.count)
SCRATCH_BYTES = len(_BUFFERS) * _TABLE_BYTES  # The scratch memory starts with a table per buffer.


class Strips:
    """This chunk's share of a job whose tiles have `rows` pixels and `block` filters.

    The methods and attributes refer to the current strip of `loop`.
    """

    first_pixel: Value
    tiles: Value

    def __init__(self, code: Code, job: Any, rows: int, block: int, writes_bits: bool) -> None:
        self._code, self._job, self._rows, self._block = code, job, rows, block
        self._tables = {name: code.scratch + i * _TABLE_BYTES for i, name in enumerate(_BUFFERS)}
        self._used = [name for name in _BUFFERS if writes_bits or name != "bits"]
        self.pixels = job.images * job.height * job.width
        self._all_tiles, self._blocks = divide_up(self.pixels, rows), divide_up(job.filters, block)
        # The chunks share out the pairs of a block and a tile, in the order of the loops.
        self._start, self._stop = code.share(self._all_tiles * self._blocks)

    def loop(self) -> Iterator[None]:
        """Emit a `for` statement's body as a loop over the strips."""
        tiles, blocks = self._all_tiles, self._blocks
        step = divide_up(tiles, divide_up(tiles, MAX_PIXELS // self._rows))
        start, stop = self._start // (step * blocks) * step, divide_up(self._stop, blocks)
        for first in self._code.loop(start, stop, step):
            self._first_tile, self.tiles = first, step.min(tiles - first)
            self.first_pixel = first * self._rows
            self._list_addresses(self.pixels.min((first + self.tiles) * self._rows))
            yield

    def loop_over_tiles(self) -> Iterator[tuple[Value, Value]]:
        """Emit the loops over a strip's blocks and tiles. Each tile prefetches its outputs."""
        code, job = self._code, self._job
        for block in code.loop(0, self._blocks):
            done = self._first_tile * self._blocks + block * self.tiles
            for tile in code.loop((self._start - done).max(0), self.tiles.min(self._stop - done)):
                for name, lines in ("residual", job.residual_lines), ("out", job.out_lines):
                    pixel = code.load(INT, self._tables[name], tile * self._rows)
                    emit_prefetches(code, lines, pixel + block * self._block * lines.itemsize)
                yield block, tile

    def find_windows(self, tile: Value) -> list[Value]:
        return self._find("windows", tile)

    def find_outputs(self, tile: Value) -> list[Pixel]:
        return [*map(Pixel, *(self._find(name, tile) for name in Pixel._fields))]

    def _find(self, name: str, tile: Value) -> list[Value]:
        table, rows = self._tables[name], self._rows
        return [self._code.load(INT, table, tile * rows + row) for row in range(rows)]

    def _list_addresses(self, stop: Value) -> None:
        """Fill each buffer's table with the addresses of the strip's pixels, up to `stop`."""
        code, job, start = self._code, self._job, self.first_pixel
        lanes = code.convert([*range(_ADDRESSES.count)], _ADDRESSES)
        tables = {name: self._tables[name] for name in self._used}
        for line in code.loop(start // job.width, divide_up(stop, job.width)):
            (image, row), left = divmod(line, job.height), line * job.width
            for pixel in code.loop(start.max(left), stop.min(left + job.width), _ADDRESSES.count):
                for name, table in tables.items():
                    buffer = getattr(job, name)
                    address = find_address(buffer, image, row, pixel - left)
                    code.store(table, pixel - start, lanes * (4 * buffer.column) + address)
        for table in tables.values():  # An incomplete tile computes its last pixel several times.
            last = code.load(INT, table, stop - start - 1)
            code.store(table, stop - start, code.convert(last, _ADDRESSES))
