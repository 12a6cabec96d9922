from tests.cluster.fixtures import config, network, outside_any_job, slurm, unbroken  # noqa: F401
