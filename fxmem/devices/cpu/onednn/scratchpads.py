"""The scratchpads of oneDNN's convolution kernels, which depend on how they share work among threads."""

from __future__ import annotations

from math import prod

from fxmem.devices.cpu.machine import Machine
from fxmem.devices.cpu.onednn.geometry import Geometry
from fxmem.devices.sizes import ceil_div, round_up

PAGE = 4096
_BATCH_ENTRY = 40  # sizeof(brgemm_batch_element_t)
_SMALL_GEMM = 64 * 1024  # multiplications for each thread below which a product is not worth splitting


def booked(size: int, alignment: int = 128) -> int:
    """One entry of a scratchpad, with its room for alignment (memory_tracking.hpp)."""
    return size + alignment if size else 0


def brgemm_batches(machine: Machine, taps: int) -> int:
    entries = ceil_div(round_up(taps * _BATCH_ENTRY, PAGE), _BATCH_ENTRY)
    return booked(machine.threads * entries * _BATCH_ENTRY, PAGE)


def brgemm_strided(machine: Machine, g: Geometry) -> int:
    """Each thread has room for a whole padded image of the gradient (jit_brgemm_conv_bwd_utils.cpp)."""
    axes = zip(g.target, g.kernel, g.padding, g.end_padding, g.stride, strict=True)
    padded = prod(n + max(0, k - 1 - a) // s + max(0, k - 1 - b) // s for n, k, a, b, s in axes)
    threads = machine.threads
    scratchpad = (
        brgemm_batches(machine, g.taps)
        + booked(threads * round_up(padded * g.groups * g.outputs, PAGE) * g.itemsize, PAGE)
        + booked(threads * PAGE, PAGE)
    )
    if g.source[-1] % g.stride[-1]:
        row = round_up(g.source[-1], g.stride[-1]) * g.stride[-1] * g.groups * g.inputs
        scratchpad += booked(threads * round_up(row, PAGE) * g.itemsize, PAGE)
    return scratchpad


def _teams(threads: int, jobs: int, job_size: int, terms: int, limit: int) -> tuple[int, int, int]:
    """Split `jobs` sums of `terms` terms: teams, threads in each, jobs for each (`reduce_balancer_t`)."""

    def split(share: int) -> tuple[int, int, int]:
        teams = min(jobs // share, threads)
        return teams, min(threads // teams, terms), ceil_div(jobs, teams)

    least = max(1, jobs // threads)
    most = max(1, limit // (threads * job_size))
    best, best_cost = split(least), jobs * terms
    share = least
    while share < jobs:
        teams, members, load = option = split(share)
        cost = load * (ceil_div(terms, members) + (members > 1))
        if (members == 1 or load <= most) and cost < best_cost:
            best, best_cost = option, cost
        share = jobs // teams + 1  # the next share that gives fewer teams
    return best


def _partial_sums(teams: int, floats: int, alignment: int = PAGE) -> int:
    """Each team's partial sums, and a page for its barrier."""
    return booked(4 * teams * floats, alignment) + booked(teams * PAGE, PAGE) if floats else 0


def _bias_reduction(machine: Machine, g: Geometry, limit: int) -> int:
    teams, members, load = _teams(machine.threads, g.groups * ceil_div(g.outputs, 8), 8, g.batch, limit)
    return _partial_sums(teams, (members - 1) * load * 8)


def direct_reduction(machine: Machine, g: Geometry, flat: bool, bias: bool) -> int:
    """Partial weight gradients of the AVX2 kernel (jit_avx2_convolution.hpp)."""
    block, limit = g.inputs if flat else 8, 1 << 21
    jobs = g.groups * ceil_div(g.inputs, block) * ceil_div(g.outputs, 8)
    size = g.taps * block * 8
    teams, members, load = _teams(machine.threads, jobs, size, g.batch * prod(g.target[:-2]), limit)
    return _partial_sums(teams, (members - 1) * load * size) + bias * _bias_reduction(machine, g, limit)


def _shrunk(blocks: int, limit: int) -> int:
    while blocks > limit and (blocks % 2 == 0 or blocks % 3 == 0):
        blocks //= 2 if blocks % 2 == 0 else 3
    return blocks


def pointwise_reduction(machine: Machine, g: Geometry, block: int, bias: bool) -> tuple[int, int]:
    """The input channels that a thread of a 1x1 kernel takes at once, and its partial weight gradients."""
    rows, columns = ceil_div(g.outputs, block), ceil_div(g.inputs, block)
    pixels = prod(g.target)
    if block == 16:
        sharing = _batch_threads(machine.threads, g, rows, columns, g.batch, pixels, pixels, 12 * block)
        return columns * block, booked((sharing - 1) * g.weight_bytes(block, block) * 4 // g.itemsize)
    whole_rows = g.channels_last and g.outputs % 8
    whole_columns = g.channels_last and (g.inputs % 8 or pixels > 1024)
    height = rows if whole_rows else _shrunk(rows, 32)
    width = columns if whole_columns else _shrunk(columns, 17 if g.channels_last else 9)
    size = height * width * 64
    limit = machine.threads * size * 8
    teams, members, load = _teams(
        machine.threads, rows // height * (columns // width), size, g.batch * pixels, limit
    )
    partial = _partial_sums(teams, members * load * size, 128) if members > 1 else 0
    return width * 8, partial + bias * _bias_reduction(machine, g, limit)


def _batch_threads(
    threads: int, g: Geometry, rows: int, columns: int, terms: int, reads: int, grads: int, writes: int
) -> int:
    """Among how many threads the AVX-512 kernels split the batch: the split with the least memory traffic.

    `reads`, `grads` and `writes` weigh a block of input, of output gradient and of weight gradient.
    """
    available = threads // g.groups
    best, least = 1, None
    for sharing in range(1, min(available, terms) + 1):
        for across in range(1, min(available // sharing, rows) + 1):
            mine = ceil_div(rows, across), ceil_div(columns, min(available // sharing // across, columns))
            traffic = ceil_div(terms, sharing) * (mine[1] * reads + mine[0] * grads) + prod(mine) * writes
            if least is None or traffic <= least:
                best, least = sharing, traffic
    return min(terms, threads) if threads // 2 < best < threads else best


def wide_reduction(machine: Machine, g: Geometry, flat: bool) -> int:
    """Partial weight gradients of the AVX-512 kernel (jit_avx512_common_conv_kernel.cpp)."""
    block = g.inputs if flat else 16
    reads, grads = prod(g.source) * block // prod(g.stride), prod(g.target) * 16
    rows, columns = ceil_div(g.outputs, 16), ceil_div(g.inputs, block)
    sharing = _batch_threads(
        machine.threads, g, rows, columns, g.batch, reads, grads, 8 * g.taps * block * 16
    )
    return booked((sharing - 1) * g.weight_bytes(block, 16) * 4 // g.itemsize)


# The 16-bit kernels sum in fp32. Those for weight gradients transpose their operands, to pair the pixels.


def pointwise_sums(machine: Machine, g: Geometry, channels: int) -> int:
    """Each thread of a 1x1 kernel has an image of the `channels` that it writes, or a share of them."""
    return booked((g.itemsize == 2) * machine.threads * 4 * prod(g.target) * round_up(channels, 16))


def _fp32_weights(g: Geometry, inputs: int, bias: bool) -> int:
    return 4 * g.groups * round_up(g.outputs, 16) * (inputs * g.taps + bias)


def paired_pointwise(machine: Machine, g: Geometry, bias: bool) -> tuple[int, int]:
    """The estimate and the bound (jit_avx512_core_bf16_1x1_conv_kernel.cpp)."""
    inputs = round_up(g.inputs, 16)
    images = machine.threads * 2 * round_up(prod(g.target), 2) * (inputs + round_up(g.outputs, 16))
    sums = _fp32_weights(g, inputs, bias)
    return images + sums, images + machine.threads * sums


def paired_weights(machine: Machine, g: Geometry, bias: bool) -> tuple[int, int]:
    """The estimate and the bound (jit_avx512_core_bf16_conv_kernel.cpp; jit_brgemm_conv_utils.cpp for AMX).

    Each group's channels are padded to a vector, so a depthwise convolution holds its images sixteen times.
    A cost model decides how many threads take images of their own.
    """
    flat = g.first_layer and not machine.amx
    inputs, run = g.inputs if flat else round_up(g.inputs, 16), 32 if machine.amx else 2
    step, border = g.stride[-1], round_up(max(g.padding[-1], g.end_padding[-1] + 1, 1), 2)
    row = step * round_up(ceil_div(g.source[-1], step) + border * (1 + machine.amx), run)
    source = 0 if flat and not g.channels_last else inputs * prod(g.source[:-1]) * row
    target = round_up(g.outputs, 16) * prod(g.target[:-1]) * round_up(g.target[-1], run)
    each = 2 * g.groups * (source + target) + _fp32_weights(g, inputs, bias)
    teams = machine.threads if machine.amx else max(1, machine.threads // g.groups)
    barriers = 2 * booked(machine.threads * PAGE, PAGE) + booked(PAGE, PAGE)  # two transposes and the sum
    return each, teams * each + barriers


# What no specialised kernel takes is unfolded and multiplied (gemm_convolution_utils.cpp).


def _vector(machine: Machine, g: Geometry) -> int:
    """Elements in a register, and so the fewest pixels that are unfolded at once."""
    return machine.lanes * 4 // g.itemsize


def _unfolded_slice(g: Geometry) -> int:
    return 0 if g.pointwise else g.inputs * g.taps * prod(g.target[-2:])


def _threads_take_images(machine: Machine, images: int, pixels: int, channels: int, g: Geometry) -> bool:
    """Whether whole images keep the threads as busy as the inside of one product would."""
    threads = machine.threads
    inner = ceil_div(pixels, machine.lanes) * ceil_div(channels, machine.lanes)
    better = images / round_up(images, threads) >= inner / round_up(inner, threads)
    return better or pixels * g.inputs * g.outputs // threads < _SMALL_GEMM


def _limit(machine: Machine, g: Geometry, fp32_source: bool = False) -> int:
    source = g.source_bytes() * (4 // g.itemsize if fp32_source else 1)
    return min(1 << 30, 15 * machine.threads * (source + g.weight_bytes() + g.target_bytes()))


def _fitted(machine: Machine, g: Geometry, threads: int, room: int, share: float, itemsize: int) -> int:
    """The threads' unfoldings, cut down to a share of `room` if they do not fit it whole."""
    size = itemsize * threads * _unfolded_slice(g)
    if size <= room:
        return booked(size)
    column = itemsize * threads * g.inputs * g.taps
    return booked(column * max(_vector(machine, g), int(room // column * share)))


def gemm_forward(machine: Machine, g: Geometry) -> tuple[int, int]:
    """The estimate and the bound. A search picks a tile that shares the L2 cache with the operands."""
    threads, pixels, depth = machine.threads, prod(g.target[-2:]), prod(g.target[:-2])
    images = g.batch * g.groups * depth
    size = 4 * _unfolded_slice(g)
    if g.channels_last:
        image = booked(4 * threads * prod(g.source) * g.inputs)
        return image + booked(threads * min(size, machine.l2_bytes // 2)), image + booked(threads * size)
    if len(g.kernel) == 2 and (images * pixels >= threads * machine.lanes or pixels < images):
        share = min(size, ceil_div(size * images, threads))
        return booked(threads * min(share, machine.l2_bytes // 2)), booked(
            threads * min(size, machine.l2_bytes)
        )
    apart = (
        pixels // threads < 512
        and (depth > 1 or g.batch > 1 or g.groups > 2)
        and _threads_take_images(machine, images, pixels, g.outputs, g)
    )
    return (booked(size * (threads if apart else 1)),) * 2


def gemm_backward_data(machine: Machine, g: Geometry, bias: bool) -> int:
    """A transposed convolution with a `bias` asks for its result in fp32, which raises the limit."""
    threads, pixels = machine.threads, prod(g.source[-2:])
    worthwhile = _threads_take_images(machine, g.batch * g.groups, pixels, g.inputs, g)
    sums = (g.itemsize == 2) * prod(g.source) * g.inputs
    if g.channels_last:
        apart = (
            len(g.kernel) == 2 and (g.depthwise or (pixels // threads < 64 and g.batch > 1)) and worthwhile
        )
        each = _unfolded_slice(g) * prod(g.target[:-2]) + (g.groups > 1) * prod(g.source) * g.inputs + sums
        return booked(4 * each * (threads if apart else 1))
    apart = (
        (prod(g.target[-2:]) // threads < 512 or g.taps < 64) and (g.batch > 1 or g.groups > 2) and worthwhile
    )
    busy = threads if apart else 1
    return _fitted(machine, g, busy, _limit(machine, g, bias), 0.1, 4) + booked(4 * busy * sums)


def gemm_backward_weights(machine: Machine, g: Geometry) -> int:
    partial = 4 * g.weight_bytes()  # oneDNN books as many floats as the weights have bytes
    sums = booked((g.itemsize == 2) * partial)
    if g.channels_last:
        each = partial + g.itemsize * (_unfolded_slice(g) + prod(g.source) * g.inputs)
    else:
        each = partial + g.itemsize * g.inputs * g.taps * _vector(machine, g)
    limit = _limit(machine, g)
    small = prod(g.target[-2:]) // machine.threads < 256
    apart = small and machine.threads * each < limit and (g.batch > 1 or g.groups > 2)
    threads = machine.threads if apart else 1
    if g.channels_last:
        return sums + booked(threads * each)
    partials = sums + booked(threads * partial)
    return partials + _fitted(machine, g, threads, limit - partials, 0.05, g.itemsize)
