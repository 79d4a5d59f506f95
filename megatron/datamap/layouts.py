"""The words that set each cluster apart.

A layout's clusters, named and ranked by loss.

From embeddings to points on a plane, and to clusters.

A general sentence embedding, which knows nothing of the scored model.

Makes a map's layouts, and keeps them so that a cluster's name means the same in the next command.
"""

import hashlib
import json
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_info

from megatron.datamap.samples import MapSamples
from megatron.files import atomic_file
from megatron.messages import UserError, import_extra, tell
from megatron.progress import ProgressLine

KEYWORDS = 6
# Chinese and Japanese are written without spaces, so pairs of their characters stand in for words.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]{{2}}|[^\\W\\d_{_UNSPACED}]{{3,24}}")
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")


def _words(text: str) -> set[str]:
    return set(_WORD.findall(_SPECIAL_TOKEN.sub(" ", text).lower())) - ENGLISH_STOP_WORDS


def cluster_keywords(texts: Sequence[str], clusters: np.ndarray) -> list[list[str]]:
    """A word ranks by the share of the cluster's samples that have it, times the log of how unusual that share is."""
    count = int(clusters.max()) + 1
    vectorizer = CountVectorizer(analyzer=_words, dtype=np.float32)
    try:
        present = vectorizer.fit_transform(texts)
    except ValueError:  # no text has a word
        return [[] for _ in range(count)]
    words, overall = vectorizer.get_feature_names_out(), np.asarray(present.mean(0)).ravel()
    members = sparse.csr_matrix((np.ones(len(clusters)), (clusters, np.arange(len(clusters)))))
    keywords = []
    for row, size in zip((members @ present).sorted_indices(), np.bincount(clusters), strict=True):
        share = row.data / size
        weight = share * np.log(1e-3 + share / overall[row.indices])
        best = np.argsort(-weight, kind="stable")[:KEYWORDS]
        keywords.append([str(words[row.indices[place]]) for place in best if weight[place] > 0])
    return keywords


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
class MapLayout:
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


def rank_clusters(kind: str, samples: MapSamples, points: np.ndarray, numbers: np.ndarray) -> list[Cluster]:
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


DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENS = 128  # the length that the default model was trained at
_CHARACTERS = 12 * _TOKENS
_TEXTS_AT_ONCE = 1024


def embed_sentences(samples: MapSamples, name: str) -> list[np.ndarray]:
    """Of the start of each text, in blocks."""
    if not any(samples.texts(1)):
        raise UserError(f"{samples.scores.path} holds no text to embed. Score again with --vocab-file.")
    library = import_extra("sentence_transformers", "map", "The sentence layout")
    try:
        model = library.SentenceTransformer(name)
    except (OSError, ValueError) as error:
        raise UserError(
            f"The sentence model {name} cannot be loaded: {str(error).strip().partition(chr(10))[0]}\n"
            "Give --sentence-model a folder or a hub id, or use --layout model, which needs no download."
        ) from None
    model.max_seq_length = min(model.max_seq_length or _TOKENS, _TOKENS)
    tell(f"Embedding the texts with {name}")
    blocks = []
    with closing(ProgressLine("Embedding", len(samples), "samples")) as progress:
        for texts in samples.full_texts(_CHARACTERS):
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                blocks.append(model.encode(texts[start : start + _TEXTS_AT_ONCE], show_progress_bar=False))
                progress.advance(len(blocks[-1]))
    return blocks


_RULES_VERSION = 1  # raise it when kept layouts must be made again
_POOLED = {"last": "at the last token", "mean": "averaged over the tokens"}


def _is_map_or_empty(folder: Path) -> bool:
    """A map's first file is a layout. A folder of the user's may have `layouts/` too, as a web site's has."""
    if any((folder / "layouts" / f"{kind}.npz").is_file() for kind in ("model", "sentence")):
        return True
    entries = [*folder.glob("*"), *folder.glob("layouts/*")]
    return all(entry.name.startswith(".") or entry == folder / "layouts" for entry in entries)


class LayoutCache:
    def __init__(self, path: Path, samples: MapSamples) -> None:
        self._kept, self._samples = path / "layouts", samples
        if path.is_file() or not _is_map_or_empty(path):
            raise UserError(f"{path} holds something other than a map. Give --output a new or empty folder.")
        manifest = samples.scores.manifest
        shown = hashlib.sha256(samples.shown.tobytes()).hexdigest()
        self._key = json.dumps([_RULES_VERSION, manifest.fingerprints, manifest.options, shown])

    def layouts(self, choice: str | None, sentence_model: str | None, clusters: int | None) -> list[MapLayout]:
        if sentence_model and choice == "model":
            raise UserError("--sentence-model is for --layout sentence or both. Leave out one of the two flags.")
        if clusters is not None and clusters > len(self._samples):
            raise UserError(f"--clusters {clusters} is more than the {len(self._samples):,} samples. Give fewer.")
        kept = {kind: self._read(kind) for kind in ("model", "sentence")}
        if choice is None and kept["sentence"]:
            choice = "both" if kept["model"] else "sentence"
        choice = choice or ("both" if sentence_model else "model")
        pooling = self._samples.scores.manifest.options["pooling"]
        layouts = []
        if choice != "sentence":
            description = f"the scored model's last layer, {_POOLED[pooling]}"
            layouts.append(self._layout("model", description, self._samples.embeddings, kept["model"], clusters))
        if choice != "model":
            name = sentence_model or str(kept["sentence"].get("description", DEFAULT_MODEL))
            embed = cache(partial(embed_sentences, self._samples, name))
            layouts.append(self._layout("sentence", name, embed, kept["sentence"], clusters))
        return layouts

    def _layout(
        self,
        kind: str,
        description: str,
        embed: Callable[[], Iterable[np.ndarray]],
        kept: dict[str, np.ndarray],
        clusters: int | None,
    ) -> MapLayout:
        if str(kept.get("description")) != description:
            vectors = reduce_dimensions(embed, len(self._samples))
            tell(f"Laying out {len(vectors):,} samples by {description}")
            kept = {"points": project(vectors), "count": np.array(0)}
        count = clusters or int(kept["count"]) or default_cluster_count(len(self._samples))
        if count != kept["count"]:
            kept |= {"count": np.array(count), "numbers": find_clusters(kept["points"], count)}
            kept |= {"key": np.array(self._key), "description": np.array(description)}
            with atomic_file(self._kept / f"{kind}.npz") as file:
                np.savez(file, allow_pickle=False, **kept)
        ranked = rank_clusters(kind, self._samples, kept["points"], kept["numbers"])
        return MapLayout(kind, description, kept["points"], ranked)

    def _read(self, kind: str) -> dict[str, np.ndarray]:
        try:
            with np.load(self._kept / f"{kind}.npz", allow_pickle=False) as kept:
                return dict(kept) if str(kept["key"]) == self._key else {}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return {}
