"""`tkernels run --execute`. It joins the executor to `tkernels.triton`, which the executor's own layer cannot import.

verdict.py        Adds up what the command's processes reported, into a summary and an exit code.
configs.py        Starts in each process. It counts the configs of autotuned kernels, and runs and compares them all.
first_calls.py    Decides where the trials of Triton's autotuner are imitated.
pytest_plugin.py  Lists the tests that ran, and skips one whose kernel cannot be executed.
"""
