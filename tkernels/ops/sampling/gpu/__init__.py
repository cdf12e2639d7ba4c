"""Sampling on a GPU. Each of the two samplers has its own modules, and both number their nodes with the same kernels.

job                                    plain               typed
the op's arguments and its results     sampling_buffers    typed_buffers
the op's tuning key and inputs         sampling_tuning     typed_tuning
the launches and their scratch         sampling_launches   typed_launches    (and shared_launches)
the kernels that pick a hop's edges    picking_kernels     typed_kernels
the kernels that number its nodes      hop_numbering_kernels
"""
