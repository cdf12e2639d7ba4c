"""All that stands in for CUDA, so that code written for a GPU runs on CPU tensors.

`standin`, `execute` and `simulate` answer questions about the GPU. `tkernels run --execute` and `tkernels check` also
pretend that there is one, and that tensors are on it. Only a *library* is told so, which here means any code outside
torch and tkernels.

    callers.py          Tells a library's calls from those of torch and tkernels.
    answers.py          `cuda_answered_by`: what `torch.cuda` says of the GPU. Every tool uses it.
    streams.py          Streams, events and the timing of a function.
    stream_order.py     Finds work on different streams that shares memory with no wait in between.
    pretending.py       `cuda_on_cpu`: the whole pretence. It puts together the modules below.
    tensors.py          Turns "cuda" into the CPU in each call of torch, and tracks which tensors are on the GPU.
    watching.py         Tells what each call of torch reads and writes.
    poison_in_torch.py  Keeps unwritten memory recognisable through those calls.
    pointers.py         Refuses a launch that is given a tensor on the host.
    dispatch.py         Runs the kernels that a library registers for CUDA with torch's dispatcher.
    autocast.py         CUDA's autocast.
    generators.py       CUDA's random generators.
"""
