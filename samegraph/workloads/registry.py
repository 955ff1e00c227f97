"""All workloads, which are the commands that run backends, by name."""

from samegraph.workloads.benchmark import Benchmark, Profiling
from samegraph.workloads.generate import Generate
from samegraph.workloads.latency import Latency
from samegraph.workloads.training import Evaluate, Train
from samegraph.workloads.verify import Verify
from samegraph.workloads.workload import Workload

WORKLOADS: dict[str, Workload] = {
    each.name: each
    for each in (Benchmark(), Verify(), Latency(), Generate(), Profiling(), Train(), Evaluate())
}
