"""GPUs for the real CuPy wheel, on a machine that has none.

    python tests/doubles/played_cuda [--gpus N] COMMAND...

Every Python process under that command sees N GPUs of 1 GiB. A stream runs only when something
waits for it, so a missing wait or order gives a wrong result. NVRTC really compiles each kernel,
and then g++ compiles it again for the CPU. This can't show speed, or that NVIDIA's driver does as
its manual says. Graphs, warp intrinsics, CUB and 16-bit kernels are not played.
"""
