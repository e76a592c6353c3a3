"""Our Triton kernels, for what torch.compile cannot fuse. Start with `cast.py`. The twins are in `../fp8_ops.py`."""
