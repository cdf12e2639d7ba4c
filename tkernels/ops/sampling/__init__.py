"""Neighbour sampling: from some seed nodes, take a few in-edges of each node, hop by hop.

There are two samplers. The *plain* one takes a `Graph`, and is public as `tkernels.sample_neighbors`. The *typed* one
takes a graph with several node and edge types, and serves `tkernels.pyg`. A call flows down this table:

    step                        plain                typed
    check, and make a Request   sample_neighbors     sample_typed
    choose a route              routing              typed_routing
      on a GPU, the op          sampling_op          typed_op           (their kernels are in gpu/)
      on a CPU, numba loops     cpu/on_cpu           cpu/on_cpu
      otherwise, plain torch    reference/           reference/
    split the sample by type                         grouping

The routes share these modules:

    graph, typed_graph   the graphs, whose indexes are built and checked by indexing/
    samples              a request and its result
    rules                what each hop takes of each edge type
    draws                the random numbers, and which edges they select
    hiding               edges that a sample must not see
    ragged               lists of different lengths, in plain torch

Some words are used throughout:

    fanout     how many in-edges a hop takes for each node
    frontier   the nodes that a hop expands: the seeds at first, and then the new nodes of the hop before
    place      an edge's index in a graph's `row`
    position   a node's index in a sample's `nodes`
    tree       one seed's own subgraph, in a disjoint sample
    item       a node of the frontier together with one edge type that leads to it
    window     the run of places from which an item may take edges
    owner      the node that was expanded to find an edge
"""
