"""Where an earlier release kept some public names. What was pickled then names them by this path."""

import sys

for module in ("factorize", "graph", "reindex", "samples", "sampling"):
    sys.modules[f"{__name__}.{module}"] = sys.modules["tkernels"]
