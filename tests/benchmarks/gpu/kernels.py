"""Sweeps the kernels' tiles beside cuBLAS, checks their bits, and prints the best as source code.

It needs no model. A rehearsal runs a few tiles in Triton's interpreter, so its times mean nothing.
"""

import contextlib
import itertools
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional
from triton.errors import TritonError

from sordino.replicas.executor.batch import Batch, Chunk
from sordino.replicas.executor.cuda import attention, layout, tiles
from sordino.replicas.executor.cuda.matmul import Linear, shared_bytes
from sordino.replicas.protocol.request import blocks_for
from tests.benchmarks.gpu.model import LLAMA_8B, TINY
from tests.benchmarks.gpu.timing import ceilings, seconds_each
from tests.replicas.executor.interpreter import mend_interpreter, multiply_in_order

BEYOND_L2_BYTES = 400 * 10**6  # weights take turns until they make this much
MOST_STAGES = 12


class Product(NamedTuple):
    table: str
    outputs: int
    inputs: int
    gates: bool = False


def products(shape):
    hidden, mlp = shape["hidden_size"], shape["intermediate_size"]
    keys = hidden // shape["num_attention_heads"] * shape["num_key_value_heads"]
    return {
        "qkv": Product("NARROW", hidden + 2 * keys, hidden),
        "output": Product("NARROW", hidden, hidden),
        "gate_up": Product("WIDE", 2 * mlp, hidden, gates=True),
        "down": Product("NARROW", hidden, mlp),
    }


def randn(device, *shape):
    """The interpreter has no bfloat16."""
    return torch.randn(
        shape, device=device, dtype=torch.float32 if device == "cpu" else torch.bfloat16
    )


def compile_together(job, launch, candidates):
    """Launch each once, on every core, which fills Triton's cache. Return those that run."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(job.size(min(12, os.cpu_count()), 1), context) as workers:
        running = workers.map(partial(_runs, launch, job.device), candidates)
        return list(itertools.compress(candidates, running))


def _runs(launch, device, candidate):
    if device == "cpu":
        mend_interpreter()
    try:
        launch(device, candidate)
    except (TritonError, RuntimeError) as error:
        print(f"{candidate} cannot run: {str(error).strip()[-100:]}")
        return False
    return True


def sweep_products(job):
    if job.is_rehearsal:
        mend_interpreter()
        multiply_in_order(setattr)
    ceilings(job)
    shipped = {*tiles.NARROW.values(), *tiles.WIDE.values()}
    others = job.size(product_tiles(job.device), {tiles.Tile(16, 64, 4, 2, inputs=32)})
    candidates = compile_together(job, product_bits, sorted(shipped | others))
    expected = product_bits(job.device, tiles.tile_for(1, 1))
    alike = {t for t in candidates if all(map(torch.equal, product_bits(job.device, t), expected))}
    job.check("the tiles in use all give the same bits", shipped <= alike)
    for tile in sorted(shipped - alike):
        print(f"{tile} is in use, and differs from the tile for one row.")
    differing = {(tile.rows, tile.inputs) for tile in candidates if tile not in alike}
    job.report(
        "tiles", tried=len(candidates), alike=len(alike), others_rows_inputs=sorted(differing)
    )

    all_rows = job.size((1, 16, 32, 64, 128, 192, 256, 384, 512, 1024, 2048), (1, 70))
    times_s = time_products(job, sorted(alike | shipped), all_rows)
    tables = {
        "with the fixed step and one kind of instruction": {
            tile for tile in alike if tile.inputs == tiles.TILE_INPUTS and tile.rows >= 64
        },
        "with any tile that gave the same bits on this GPU": alike,
    }
    for title, allowed in tables.items():
        print(f"\n# For cuda/tiles.py, {title}. Times are for a layer.")
        for table in ("NARROW", "WIDE"):
            print_table(job, table, {rows: times_s[table, rows] for rows in all_rows}, allowed)


def product_tiles(device):
    """Each with as many stages as fit, and with as many as leave room for a second program."""
    found, room = set(), shared_bytes(torch.device(device, 0)) if device == "cuda" else 0
    sides = (16, 32, 64, 128, 256)
    for rows, outputs, inputs in itertools.product(sides, sides, (64, 128, 256)):
        is_lopsided = rows > 2 * outputs and rows > 64
        if is_lopsided or rows * outputs > 128 * 256 or (inputs == 256 and rows > 32):
            continue
        tile = tiles.Tile(
            rows, outputs, 8 if rows * outputs >= 128 * 128 else 4, MOST_STAGES, inputs
        )
        found |= {tile.within(share, item_bytes=2) for share in (room, room // 2 - 1024)}
    return {tile for tile in found if tile.stages > 1}


def product_bits(device, tile):
    """Sums in float32 show a change of order that rounding to bfloat16 would mostly hide."""
    torch.manual_seed(0)
    count, size = (20, 64) if device == "cpu" else (300, 4096)
    rows, weight = randn(device, count, size), randn(device, size, size) * size**-0.5
    kinds = ({"result": torch.float32}, {}, {"gates": True})
    return [Linear(weight, **kind, compiles=False)(rows, tile) for kind in kinds]


def time_products(job, candidates, all_rows):
    """Seconds for all of a table's products in a layer: by table and rows, and then by tile."""
    times_s = {}
    for name, product in products(job.size(LLAMA_8B, TINY)).items():
        copies = job.size(math.ceil(BEYOND_L2_BYTES / 2 / product.outputs / product.inputs), 1)
        weights = [randn(job.device, product.outputs, product.inputs) / 64 for _ in range(copies)]
        linears = [Linear(each, gates=product.gates, compiles=False) for each in weights]
        for count in all_rows:
            rows, in_use = (
                randn(job.device, count, product.inputs),
                in_use_for(product.table, count),
            )
            calls = {"cuBLAS": [partial(functional.linear, rows, each) for each in weights]}
            for tile in candidates:
                if tile == in_use or count / 16 <= tile.rows <= max(64, 2 * count - 1):
                    calls[tile] = [partial(linear, rows, tile) for linear in linears]
            own_s = {key: seconds_each(each, job.device) for key, each in calls.items()}
            sums_s = times_s.setdefault((product.table, count), dict.fromkeys(own_s, 0.0))
            for key, seconds in own_s.items():
                sums_s[key] += seconds
            if count in (1, 128, 2048):
                job.report(
                    f"{name}, {count} rows",
                    in_use_us=1e6 * own_s[in_use],
                    cublas_us=1e6 * own_s.pop("cuBLAS"),
                    best_us=1e6 * min(own_s.values()),
                    best=min(own_s, key=own_s.get),
                )
    return times_s


def in_use_for(table, rows):
    return tiles.tile_for(rows, tiles.NARROW_OUTPUTS + (table == "WIDE"))


def print_table(job, table, times_s, allowed):
    print(f"{table}: Table = {{")
    for rows, by_tile in times_s.items():
        best = min(allowed & by_tile.keys(), key=by_tile.get, default=in_use_for(table, rows))
        best_us, in_use_us, cublas_us = (
            1e6 * by_tile[key] for key in (best, in_use_for(table, rows), "cuBLAS")
        )
        bound = "math.inf" if rows == max(times_s) else rows
        figures = f"{best_us:.1f} us; in use {in_use_us:.1f}, cuBLAS {cublas_us:.1f}"
        print(f"    {bound}: Tile{tuple(best)},  # {figures}")
    print("}")


class Attending(NamedTuple):
    tile: attention.Tile
    segment_keys: int

    @contextlib.contextmanager
    def in_use(self):
        with (
            mock.patch.object(attention, "TILE", self.tile),
            mock.patch.object(layout, "SEGMENT_KEYS", self.segment_keys),
        ):
            yield


def sweep_attention(job):
    """One tile must serve every load, and a change to it changes the bits. So it lists them."""
    if job.is_rehearsal:
        mend_interpreter()
        multiply_in_order(setattr)
    bytes_per_s = ceilings(job).bytes_per_s
    shipped = Attending(attention.TILE, layout.SEGMENT_KEYS)
    shapes = [(64, 64, 4), (64, 32, 4), (64, 128, 4), (128, 64, 8), (16, 64, 4)]
    others = {Attending(attention.Tile(*s, stages), 256) for s in shapes for stages in (3, 5, 7)}
    others |= {shipped._replace(segment_keys=keys) for keys in (128, 512, 1024)}
    candidates = [
        shipped,
        *job.size(sorted(others - {shipped}), [shipped._replace(segment_keys=64)]),
    ]
    # The start and the tokens of each chunk.
    loads = {
        "1x2000": job.size([(1999, 1)], [(299, 1)]),
        "128x2000": job.size([(1999, 1)] * 128, [(99, 1)] * 2),
        "1x30000": job.size([(29_999, 1)], [(599, 1)]),
        "prompt": job.size([(0, 2048)], [(0, 40)]),
        "late_chunk": job.size([(14_336, 2048)], [(300, 40)]),
    }
    floors_us = {
        f"{name}_us": 1e6 * sum(map(sum, spans)) * token_bytes(job.device) / bytes_per_s
        for name, spans in loads.items()
    }
    job.report("reading the keys and values alone", **floors_us)
    for candidate in compile_together(job, splitting_changes_no_bit, candidates):
        is_invariant = splitting_changes_no_bit(job.device, candidate)
        with candidate.in_use():
            times_us = {
                f"{name}_us": 1e6 * seconds_each(attending(job.device, spans), job.device)
                for name, spans in loads.items()
            }
        name = f"Tile{tuple(candidate.tile)}, segments of {candidate.segment_keys}"
        job.report(name, **times_us, invariant=is_invariant)
        if candidate == shipped:
            job.check(
                "that tile, which is in use, gives the same bits split or whole", is_invariant
            )


def heads_of(device):
    shape = TINY if device == "cpu" else LLAMA_8B
    heads = shape["num_attention_heads"]
    return heads, shape["num_key_value_heads"], shape["hidden_size"] // heads


def token_bytes(device):
    _, kv_heads, size = heads_of(device)
    return 2 * kv_heads * size * 2


def attend(device, chunks, pages, qkv):
    """Return a call of attention, with its indices already on the device."""
    heads = heads_of(device)
    batch = Batch(chunks, 1, 2**20, len(pages))
    laid = layout.Layout.of(batch, attention.run_tokens(*heads), pages.device)
    return partial(attention.attend, laid, pages, qkv, heads[2] ** -0.5, 2**20)


def attending(device, spans):
    """Calls over scattered blocks, in as many layers' caches as overflow the L2 cache."""
    heads, kv_heads, size = heads_of(device)
    counts = [blocks_for(start + tokens) for start, tokens in spans]
    tables = torch.randperm(sum(counts)).split(counts)
    chunks = [
        Chunk([0] * tokens, start, table.tolist(), 0)
        for (start, tokens), table in zip(spans, tables, strict=True)
    ]
    qkv = randn(device, sum(tokens for _, tokens in spans), heads + 2 * kv_heads, size)
    layer_bytes = sum(counts) * 16 * token_bytes(device)
    layers = 1 if device == "cpu" else math.ceil(BEYOND_L2_BYTES / layer_bytes)
    cache = randn(device, layers, sum(counts), 16, 2 * kv_heads, size)
    return [attend(device, chunks, pages, qkv) for pages in cache]


def splitting_changes_no_bit(device, candidate):
    heads, kv_heads, size = heads_of(device)
    end, count = (300, 40) if device == "cpu" else (4000, 300)
    blocks = range(blocks_for(end))
    pages = randn(device, len(blocks), 16, 2 * kv_heads, size)
    qkv = randn(device, count, heads + 2 * kv_heads, size)
    singles = [Chunk([0], at, blocks, 0) for at in range(end - count, end, 7)]
    with candidate.in_use():
        whole = attend(device, [Chunk([0] * count, end - count, blocks, 0)], pages, qkv)()
        split = attend(device, singles, pages, qkv[::7].contiguous())()
    return torch.equal(split, whole[::7])
