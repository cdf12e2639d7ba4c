"""Ops that give ids the numbers 0, 1, 2, ... in order of first appearance. Such a number is called the id's *code*."""
