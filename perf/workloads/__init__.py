"""What the main benchmark runs. `catalogue.py` lists the workloads, and `sweeps.py` the series of growing sizes."""
