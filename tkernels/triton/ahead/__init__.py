"""Fills Triton's cache from a recording, with no GPU, so that a program starts with nothing to compile.

`building.build_cache` is `tkernels compile`. For each kernel or op of the recording:

1. finding.py   imports it, while the process seems to have the target GPU.
2. variants.py  adds to its recorded launches those that other lengths would give.
3. configs.py   picks the configs that a program could be served, or could check them against.
4. planning.py  launches all of those on blank tensors. Each compile that Triton asks for is noted, and put off.
5. building.py  runs the compiles side by side, and says what came of them.

specialisations.py notes in the cache what each kernel was compiled for, so that `run --on-compile` can say what is new.
"""
