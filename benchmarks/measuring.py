"""Times our form and its peers turn by turn, so that both meet the same machine."""

import functools
import itertools
import re
import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile

from daod_kernels.products import product

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def seconds(function, *args):
    started = time.perf_counter()
    function(*args)
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def race(benchmark, ours, peers, arguments=tuple, rounds=None):
    """Record the median time of `ours`, and of the fastest of `peers`, on new `arguments()` in each round.

    Without `rounds`, all are first called to compile and warm up, and get as many rounds as fit in about a second.
    """
    if rounds is None:
        for function in (ours, *peers.values()):
            seconds(function, *arguments())
        once = seconds(next(iter(peers.values())), *arguments())
        rounds = 2 if once > 1 else min(max(int(1 / once), 3), 200)
    times = {name: [] for name in peers}

    def peers_first():
        fresh = arguments()
        for name, peer in peers.items():
            times[name].append(seconds(peer, *fresh))
        return (ours, *fresh), {}

    benchmark.pedantic(seconds, setup=peers_first, rounds=rounds)
    peer = min(times, key=lambda name: statistics.median(times[name]))
    own, other = benchmark.stats.stats.median, statistics.median(times[peer])
    benchmark.extra_info.update(seconds=own, peer=peer, peer_seconds=other, ratio=other / own)
    return peer


def profiled(function, *args):
    """The most memory that the call's tensors hold at once, and the share of its time in convolutions and products."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with profile(
        activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (DEVICE == "cuda")], profile_memory=True
    ) as recorded:
        elapsed = seconds(function, *args)
    library = [
        one
        for one in recorded.key_averages()
        if re.fullmatch(r"aten::(\w*convolution\w*|(add|b|badd)?b?mm_?)|mkldnn::\w+", one.key)
    ]
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() - before, sum(
            one.self_device_time_total for one in library
        ) / 1e6 / elapsed
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    return peak, sum(one.self_cpu_time_total for one in library) / 1e6 / elapsed


@functools.cache
def bytes_per_second():
    """Of a large copy, counting what is read and what is written."""
    source, copy = torch.randn(2, 2**26, device=DEVICE)
    return 2 * source.nbytes / min(seconds(copy.copy_, source) for _ in range(5))


@functools.cache
def operations_per_second(dtype):
    """Of a large matrix product, in `dtype` on a GPU and in float32 on a CPU."""
    side = 8192 if DEVICE == "cuda" else 1536
    matrix = torch.randn(side, side, device=DEVICE, dtype=dtype if DEVICE == "cuda" else torch.float32)
    return 2 * side**3 / min(seconds(product, matrix, matrix) for _ in range(5))
