"""A stream-ordered CUDA memory pool. `streamalloc.torch` makes it PyTorch's allocator."""
