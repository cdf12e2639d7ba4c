"""`tkernels check`, which compares an op with its reference at many sizes, layouts and configs.

Start at `checking.py`. docs/reference/checks.md describes the checks for users.

The flow of a check:
    checking.py         `check`, which decides what to run for each example of an op.
    examiner.py         Makes the comparisons on one set of arguments.
    outcome.py          What the check of one example found.
    blame.py            Decides whether an error is the op's fault, a refusal, or a limit of this machine.

What is compared:
    oracle.py           Runs a call on copies of its arguments, and compares it with the reference.
    gradient_check.py   Compares gradients, and sees that a backward pass overwrites nothing.
    function_check.py   Calls the op through each of its public functions.
    full_size.py        Looks for int32 overflow in an example that is too large to run.

What is tried:
    sizes.py            Chooses the other sizes of an example.
    redrawing.py        Makes an example's arguments again, at other sizes or with values of one sign.
    variants.py         Cuts finished arguments, and copies them into other layouts.
    config_coverage.py  The configs to run.

How it runs:
    running.py          Runs kernels on a GPU, in the executor or in the simulator.
    untouched.py        Huge tensors that take no memory.
"""
