"""From embeddings to points on a plane, and to clusters."""

import math
import warnings
from collections.abc import Callable, Iterable

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_info

from megatron.messages import import_extra

_DIMENSIONS = 50
_FITTED_ON = 20_000
_NEIGHBOURS = 15
_LARGE = 10_000


def reduce_dimensions(blocks: Callable[[], Iterable[np.ndarray]], count: int) -> np.ndarray:
    """Unit vectors along the principal axes. The full embeddings are read twice, and never held together."""
    stride = math.ceil(count / _FITTED_ON)
    some = np.concatenate([block[::stride].copy() for block in blocks()])
    # A few of a language model's dimensions are vastly larger than the rest, and would decide the map alone.
    mean, spread = some.mean(0), some.std(0) + 1e-6
    axes = randomized_svd(normalize((some - mean) / spread), _DIMENSIONS, random_state=0)[2].T
    return np.concatenate([normalize((block - mean) / spread @ axes) for block in blocks()])


def project(vectors: np.ndarray) -> np.ndarray:
    """t-SNE over a graph of few neighbours."""
    tsne = import_extra("openTSNE", "map", "deepy map")
    # Copies of a sample would have only each other for neighbours, and no distance to go by.
    distinct, original = np.unique(vectors, axis=0, return_inverse=True)
    if len(distinct) <= 3:
        return np.eye(3, 2, dtype=np.float32)[original.ravel()]
    large = len(distinct) >= _LARGE
    jobs = max(pool["num_threads"] for pool in threadpool_info()) if large else 1
    # Left to choose, openTSNE imports pynndescent, which compiles for up to a minute and is then not used.
    search = tsne.nearest_neighbors.Annoy if large else tsne.nearest_neighbors.Sklearn
    index = search(distinct, min(_NEIGHBOURS, len(distinct) // 3), n_jobs=jobs, random_state=0)
    neighbours = tsne.affinity.Uniform(knn_index=index)
    # Without lasting exaggeration a large map fills a disc, with no gaps between its clusters.
    layout = tsne.TSNE(n_iter=350, exaggeration=1.5 if large else 1, n_jobs=jobs, random_state=0)
    points = layout.fit(distinct, affinities=neighbours)
    return np.asarray(points, np.float32)[original.ravel()]


def default_cluster_count(samples: int) -> int:
    return min(max(round(math.sqrt(samples / 2)), 2), 150)


def find_clusters(points: np.ndarray, count: int) -> np.ndarray:
    """On the plane, so that each cluster is one region of the map."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # fewer distinct points than clusters
        return KMeans(count, n_init=4, random_state=0).fit_predict(points)
