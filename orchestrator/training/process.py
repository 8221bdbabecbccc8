"""The settings of a process that trains. Its libraries read them once, when it starts."""

ENVIRONMENT = {
    # By default glibc gives each large tensor back to the kernel, and page faults dominate a step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    # Each step has new shapes. oneDNN's kernels for the old ones would fragment a gigabyte of heap.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128",
    "LRU_CACHE_CAPACITY": "128",
}
