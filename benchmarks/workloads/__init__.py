from workloads import elementwise
from workloads.base import Workload

WORKLOADS: list[Workload] = [*elementwise.WORKLOADS]
