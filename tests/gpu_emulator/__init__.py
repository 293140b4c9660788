"""Compile the kernel for a named GPU, through Mosaic, LLVM and ptxas, and run its PTX on the CPU.

`make test-kernel` installs the CUDA compiler that this needs; gcc must be on the PATH. Threads run sequentially, so
it shows no speed, no races, and no faults of ptxas or the driver. An unknown instruction is an error that quotes it:
add it to `ptx.py`.
"""
