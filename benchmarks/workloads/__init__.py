from workloads import catalogue, contraction, elementwise, gaussian, mixture, sequences, structured
from workloads.base import Workload

WORKLOADS: list[Workload] = [
    *elementwise.WORKLOADS,
    *catalogue.WORKLOADS,
    *gaussian.WORKLOADS,
    *structured.WORKLOADS,
    *mixture.WORKLOADS,
    *sequences.WORKLOADS,
    *contraction.WORKLOADS,
    elementwise.SMALL,
]
