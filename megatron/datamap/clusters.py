"""A layout's clusters, named and ranked by loss."""

from dataclasses import dataclass

import numpy as np

from megatron.datamap.keywords import cluster_keywords
from megatron.datamap.samples import Samples

_KEYWORD_CHARACTERS = 600


@dataclass(frozen=True)
class Cluster:
    name: str
    """The layout's initial and the rank by loss, such as M1."""
    members: np.ndarray
    """Positions among the samples, the most central first."""
    keywords: list[str]
    loss: float
    """The mean over all its counted tokens. In a mean over samples, one-word responses would drown all else."""
    centre: tuple[float, float]

    def label(self, words: int = 3) -> str:
        return f"{self.name} {', '.join(self.keywords[:words])}".strip()


@dataclass(frozen=True)
class Layout:
    kind: str
    """`model` or `sentence`."""
    description: str
    points: np.ndarray
    clusters: list[Cluster]
    """The highest loss first."""

    def ranks(self) -> np.ndarray:
        """Each sample's position in `clusters`."""
        ranks = np.empty(len(self.points), np.int32)
        for rank, cluster in enumerate(self.clusters):
            ranks[cluster.members] = rank
        return ranks


def rank_clusters(kind: str, samples: Samples, points: np.ndarray, numbers: np.ndarray) -> list[Cluster]:
    numbers = np.unique(numbers, return_inverse=True)[1]
    counted = samples.weights
    losses = np.bincount(numbers, samples.column("loss") * counted) / np.bincount(numbers, counted)
    keywords = cluster_keywords(samples.texts(_KEYWORD_CHARACTERS), numbers)
    clusters = []
    for rank, number in enumerate(np.argsort(-losses, kind="stable"), 1):
        members = np.flatnonzero(numbers == number)
        members = members[np.argsort(np.linalg.norm(points[members] - np.median(points[members], 0), axis=1))]
        x, y = points[members[0]].tolist()
        clusters.append(Cluster(f"{kind[0].upper()}{rank}", members, keywords[number], float(losses[number]), (x, y)))
    return clusters
