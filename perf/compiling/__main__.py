import sys

from tkernels.perf.compiling.cases import main

sys.exit(main(sys.argv[1:]))
