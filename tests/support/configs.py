"""Plans a command's configs from keywords, without running anything."""

from samegraph.config.keywords import parse_keywords
from samegraph.study.planning import make_configs
from samegraph.study.study_file import sweeps_of
from samegraph.workloads.registry import WORKLOADS


def configs_of(command, cluster=None, **keywords):
    (options,) = sweeps_of(command, parse_keywords(WORKLOADS[command].all_groups, keywords))
    return make_configs(command, options, cluster=cluster)
