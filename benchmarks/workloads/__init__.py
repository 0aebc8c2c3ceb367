from workloads import catalogue, contraction, elementwise, gaussian, sequences
from workloads.base import Workload

WORKLOADS: list[Workload] = [
    workload
    for module in (elementwise, gaussian, sequences, contraction, catalogue)
    for workload in module.WORKLOADS
]
