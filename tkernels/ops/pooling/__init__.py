"""Ops that gather rows of a table and reduce them in groups, called bags.

The gradient of a gather is such a sum too, so the backward passes of the other gathers also live here.
"""
