from workloads import catalogue, contraction, elementwise, gaussian, mixture, sequences
from workloads.base import Workload

WORKLOADS: list[Workload] = [
    *elementwise.WORKLOADS,
    *catalogue.WORKLOADS,
    *gaussian.WORKLOADS,
    *mixture.WORKLOADS,
    *sequences.WORKLOADS,
    *contraction.WORKLOADS,
    elementwise.SMALL,
]
