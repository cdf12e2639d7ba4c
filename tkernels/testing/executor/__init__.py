"""The executor, which compiles a kernel for a GPU and runs the resulting PTX on CPU tensors, thread by thread.

PTX is NVIDIA's portable assembly language. Unlike the simulator, the executor tests what the compiler made of the
kernel, and it finds races within a program too. Start at `device.py`.

    device.py         `execute`, and the stand-in GPU that runs each launch.
    arguments.py      Turns a launch's arguments, tensor descriptors among them, into the bits of parameters.
    addresses.py      Finds the live tensors that a kernel reaches through a table of addresses.
    poisoning.py      Poisons the memory of `torch.empty`.
    whole_process.py  `tkernels run --execute`, which keeps a whole process inside `execute`.
    ptx/              The interpreter of PTX, in Python and C.
"""
