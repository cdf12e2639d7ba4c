"""Where an earlier release kept some public names. What was pickled then names them by this path."""

import sys

for module in ("embedding_bag", "gather_cat", "gather_reduce"):
    sys.modules[f"{__name__}.{module}"] = sys.modules["tkernels"]
