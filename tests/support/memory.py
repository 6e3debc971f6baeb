"""The real peak of the bytes that a call requests from PyTorch's allocators."""

import torch
from torch._C._profiler import _EventType
from torch.profiler import ProfilerActivity, profile


def _allocations(events):
    for event in events:
        if event.tag == _EventType.Allocation:
            yield event.start_time_ns, event.extra_fields.alloc_size
        yield from _allocations(event.children)


def _peak_on_cpu(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        call()
    held = peak = 0
    events = _allocations(profiler.profiler.kineto_results.experimental_event_tree())
    for _, change in sorted(events, key=lambda event: event[0]):
        held += change
        peak = max(peak, held)
    return peak


def _peak_on_gpu(call):
    call()  # cuBLAS's standing workspace doesn't count
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def peak_bytes(call, device):
    """The most that `call()` holds at once, whatever it returns included. On a GPU it is called twice."""
    return _peak_on_gpu(call) if torch.device(device).type == "cuda" else _peak_on_cpu(call)
