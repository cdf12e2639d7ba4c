"""The parts of `tkernels demo`, which builds a GNN's mini-batches and then tunes, checks and times the ops on them.

`graph_files` and `edge_lists` read a graph file, and `graphs` turns it into a dataset. `batches` builds a mini-batch,
`stages` prepares and checks its calls, and `training` fits a small model. `tkernels/cli/demo.py` runs them in order.
"""
