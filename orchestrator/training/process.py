"""The settings of a process that trains. Its libraries read them once, when it starts."""

import os

CPU_ENVIRONMENT = {
    # By default glibc gives each large tensor back to the kernel, and page faults dominate a step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # Each step has new shapes. oneDNN's kernels for the old ones would fragment a gigabyte of heap.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "128",
}
_GPU_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def worker_environment(on_gpu: bool) -> dict[str, str]:
    if not on_gpu:
        return CPU_ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}  # Ray does not hide others' GPUs.
    chosen = {name: os.environ[name] for name in _GPU_ALLOCATOR if name in os.environ}
    # Each pass has another number of tokens, which would fragment blocks of fixed sizes.
    return chosen or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
