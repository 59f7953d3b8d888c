"""Measuring on a Dask cluster.

In the tuner, `measurer` turns requests into jobs, `fleet` gives each to a free device and copes
with those that are lost, and `link` carries them. In a worker, `worker` takes them.
"""

from collections.abc import Mapping

from metasched import Cluster, ClusterAddress, ClusterFactory, Order, hookimpl

METASCHED_API = 1


@hookimpl
def metasched_clusters() -> Mapping[str, ClusterFactory]:
    return {"tcp": connect, "tls": connect}


def connect(address: ClusterAddress, order: Order) -> Cluster:
    from .measurer import DaskCluster  # Dask takes a second to import.

    return DaskCluster(address, order)
