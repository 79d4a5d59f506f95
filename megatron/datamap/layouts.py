"""Places the samples on a plane, and groups them into named clusters.

    embeddings [samples, hidden] -> PCA [samples, 50] -> t-SNE [samples, 2] -> k-means -> keywords, ranked by loss

The embeddings are the scored model's, or a general sentence embedding's. Points and cluster assignments are cached in
the map's folder, so that a cluster's name means the same in the next command.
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

_CACHE_VERSION = 1  # raise it when cached layouts must be computed again
_POOLING_NAMES = {"last": "at the last token", "mean": "averaged over the tokens"}

_DEFAULT_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCE_TOKENS = 128  # the length that the default model was trained at
_SENTENCE_CHARACTERS = 12 * _SENTENCE_TOKENS
_SENTENCES_PER_CALL = 1024

_PCA_DIMENSIONS = 50
_PCA_FIT_SAMPLES = 20_000
_TSNE_NEIGHBOURS = 15
_LARGE_MAP_SAMPLES = 10_000

_NUM_KEYWORDS = 6
_KEYWORD_CHARACTERS = 600  # of each text
# Chinese and Japanese are written without spaces, so pairs of their characters stand in for words.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]{{2}}|[^\\W\\d_{_UNSPACED}]{{3,24}}")
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")


@dataclass(frozen=True)
class Cluster:
    name: str
    """The layout's initial and the cluster's rank by loss, such as M1."""
    members: np.ndarray
    """The indices of its samples, the most central first."""
    keywords: list[str]
    loss: float
    """The mean over all its counted tokens. In a mean over samples, one-word responses would drown all else."""
    centre: tuple[float, float]

    def label(self, num_keywords: int = 3) -> str:
        return f"{self.name} {', '.join(self.keywords[:num_keywords])}".strip()


@dataclass(frozen=True)
class MapLayout:
    kind: str
    """`model` or `sentence`."""
    description: str
    """The embedding that it comes from."""
    points: np.ndarray
    """float32 [samples, 2]."""
    clusters: list[Cluster]
    """The highest loss first."""

    def ranks(self) -> np.ndarray:
        """Return int32 [samples]: the index in `clusters` of each sample's cluster."""
        ranks = np.empty(len(self.points), np.int32)
        for rank, cluster in enumerate(self.clusters):
            ranks[cluster.members] = rank
        return ranks


class LayoutCache:
    """Computes a map's layouts, or loads them from `<folder>/layouts/<kind>.npz` if the scores are the same."""

    def __init__(self, folder: Path, samples: MapSamples) -> None:
        if folder.is_file() or not _is_map_or_empty(folder):
            raise UserError(f"{folder} holds something other than a map. Give --output a new or empty folder.")
        self._folder = folder / "layouts"
        self._samples = samples
        manifest = samples.scores.manifest
        shown = hashlib.sha256(samples.shown.tobytes()).hexdigest()
        self._key = json.dumps([_CACHE_VERSION, manifest.fingerprints, manifest.options, shown])

    def layouts(self, choice: str | None, sentence_model: str | None, num_clusters: int | None) -> list[MapLayout]:
        """Return the `model` layout, the `sentence` layout or `both`. An argument of None keeps its cached value."""
        if sentence_model and choice == "model":
            raise UserError("--sentence-model is for --layout sentence or both. Leave out one of the two flags.")
        if num_clusters is not None and num_clusters > len(self._samples):
            raise UserError(f"--clusters {num_clusters} is more than the {len(self._samples):,} samples. Give fewer.")
        cached_model = self._load("model")
        cached_sentence = self._load("sentence")
        if choice is None:
            if cached_sentence and not cached_model:
                choice = "sentence"
            elif cached_sentence or sentence_model:
                choice = "both"
            else:
                choice = "model"

        layouts = []
        if choice != "sentence":
            pooling = self._samples.scores.manifest.options["pooling"]
            description = f"the scored model's last layer, {_POOLING_NAMES[pooling]}"
            layouts.append(self._build("model", description, self._samples.embeddings, cached_model, num_clusters))
        if choice != "model":
            name = sentence_model or str(cached_sentence.get("description", _DEFAULT_SENTENCE_MODEL))
            embed = cache(partial(embed_sentences, self._samples, name))  # PCA asks for the embeddings twice
            layouts.append(self._build("sentence", name, embed, cached_sentence, num_clusters))
        return layouts

    def _build(
        self,
        kind: str,
        description: str,
        embed: Callable[[], Iterable[np.ndarray]],
        cached: dict[str, np.ndarray],
        num_clusters: int | None,
    ) -> MapLayout:
        """Compute whatever the cache lacks. Another embedding needs new points, and another count only new clusters."""
        if str(cached.get("description")) != description:
            vectors = reduce_dimensions(embed, len(self._samples))
            tell(f"Laying out {len(vectors):,} samples by {description}")
            cached = {"points": project(vectors), "count": np.array(0)}  # a count of 0: not clustered yet
        count = num_clusters or int(cached["count"]) or _default_num_clusters(len(self._samples))
        if count != cached["count"]:
            cached["count"] = np.array(count)
            cached["numbers"] = find_clusters(cached["points"], count)
            cached["key"] = np.array(self._key)
            cached["description"] = np.array(description)
            with atomic_file(self._folder / f"{kind}.npz") as file:
                np.savez(file, allow_pickle=False, **cached)
        clusters = rank_clusters(kind, self._samples, cached["points"], cached["numbers"])
        return MapLayout(kind, description, cached["points"], clusters)

    def _load(self, kind: str) -> dict[str, np.ndarray]:
        """Return a cached layout's arrays, or {} if it is missing, damaged or of other scores."""
        try:
            with np.load(self._folder / f"{kind}.npz", allow_pickle=False) as cached:
                return dict(cached) if str(cached["key"]) == self._key else {}
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return {}


def embed_sentences(samples: MapSamples, model_name: str) -> list[np.ndarray]:
    """Embed the start of each text with a sentence-transformers model. Returns blocks of [samples, dim]."""
    if not any(samples.texts(1)):
        raise UserError(f"{samples.scores.path} holds no text to embed. Score again with --vocab-file.")
    library = import_extra("sentence_transformers", "map", "The sentence layout")
    try:
        model = library.SentenceTransformer(model_name)
    except (OSError, ValueError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The sentence model {model_name} cannot be loaded: {first_line}\n"
            "Give --sentence-model a folder or a hub id, or use --layout model, which needs no download."
        ) from None
    model.max_seq_length = min(model.max_seq_length or _SENTENCE_TOKENS, _SENTENCE_TOKENS)
    tell(f"Embedding the texts with {model_name}")
    blocks = []
    with closing(ProgressLine("Embedding", len(samples), "samples")) as progress:
        for texts in samples.full_texts(_SENTENCE_CHARACTERS):
            for start in range(0, len(texts), _SENTENCES_PER_CALL):
                blocks.append(model.encode(texts[start : start + _SENTENCES_PER_CALL], show_progress_bar=False))
                progress.advance(len(blocks[-1]))
    return blocks


def reduce_dimensions(read_blocks: Callable[[], Iterable[np.ndarray]], num_samples: int) -> np.ndarray:
    """Project embeddings onto their principal axes, as unit vectors: [samples, hidden] -> [samples, 50].

    The axes are fitted on a subset. The embeddings are read twice, and never all held at once.
    """
    stride = math.ceil(num_samples / _PCA_FIT_SAMPLES)
    subset = np.concatenate([block[::stride].copy() for block in read_blocks()])  # a view would keep its block alive
    # Standardise, because a few of a language model's dimensions are vastly larger than the rest.
    mean = subset.mean(0)
    std = subset.std(0) + 1e-6
    _, _, axes = randomized_svd(normalize((subset - mean) / std), _PCA_DIMENSIONS, random_state=0)
    return np.concatenate([normalize((block - mean) / std @ axes.T) for block in read_blocks()])


def project(vectors: np.ndarray) -> np.ndarray:
    """Run t-SNE over a k-nearest-neighbour graph with uniform affinities: [samples, dim] -> [samples, 2]."""
    tsne = import_extra("openTSNE", "map", "deepy map")
    # Duplicates would have only each other for neighbours, and no distance to go by. They share one point instead.
    distinct, inverse = np.unique(vectors, axis=0, return_inverse=True)
    if len(distinct) <= 3:
        return np.eye(3, 2, dtype=np.float32)[inverse.ravel()]
    # The search is named here because openTSNE, left to choose, imports pynndescent. That compiles for up to a minute,
    # and is then not used.
    if len(distinct) >= _LARGE_MAP_SAMPLES:
        search = tsne.nearest_neighbors.Annoy
        num_jobs = max(pool["num_threads"] for pool in threadpool_info())
        exaggeration = 1.5  # without it, a large map fills a disc, with no gaps between its clusters
    else:
        search = tsne.nearest_neighbors.Sklearn
        num_jobs = 1
        exaggeration = 1
    index = search(distinct, min(_TSNE_NEIGHBOURS, len(distinct) // 3), n_jobs=num_jobs, random_state=0)
    affinities = tsne.affinity.Uniform(knn_index=index)
    model = tsne.TSNE(n_iter=350, exaggeration=exaggeration, n_jobs=num_jobs, random_state=0)
    points = model.fit(distinct, affinities=affinities)
    return np.asarray(points, np.float32)[inverse.ravel()]


def find_clusters(points: np.ndarray, num_clusters: int) -> np.ndarray:
    """Return each point's k-means cluster. Clustering the plane makes each cluster one region of the map."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # fewer distinct points than clusters
        return KMeans(num_clusters, n_init=4, random_state=0).fit_predict(points)


def rank_clusters(kind: str, samples: MapSamples, points: np.ndarray, cluster_ids: np.ndarray) -> list[Cluster]:
    """Name and describe the clusters, the highest loss first. `cluster_ids` is [samples]."""
    _, cluster_ids = np.unique(cluster_ids, return_inverse=True)  # renumber, in case a cluster is empty
    weights = samples.weights
    losses = np.bincount(cluster_ids, samples.column("loss") * weights) / np.bincount(cluster_ids, weights)
    keywords = cluster_keywords(samples.texts(_KEYWORD_CHARACTERS), cluster_ids)
    clusters = []
    for rank, cluster_id in enumerate(np.argsort(-losses, kind="stable"), 1):
        members = np.flatnonzero(cluster_ids == cluster_id)
        distances = np.linalg.norm(points[members] - np.median(points[members], 0), axis=1)
        members = members[np.argsort(distances)]
        x, y = points[members[0]].tolist()
        name = f"{kind[0].upper()}{rank}"
        clusters.append(Cluster(name, members, keywords[cluster_id], float(losses[cluster_id]), (x, y)))
    return clusters


def cluster_keywords(texts: Sequence[str], cluster_ids: np.ndarray) -> list[list[str]]:
    """Return the words that set each cluster apart.

    A word scores p * log(p / q), where p is the share of the cluster's samples that have it, and q that of all samples.
    """
    vectorizer = CountVectorizer(analyzer=_distinct_words, dtype=np.float32)
    try:
        has_word = vectorizer.fit_transform(texts)  # sparse [samples, words]
    except ValueError:  # no text has a word
        return [[] for _ in range(int(cluster_ids.max()) + 1)]
    words = vectorizer.get_feature_names_out()
    overall_shares = np.asarray(has_word.mean(0)).ravel()  # [words]
    num_samples = len(cluster_ids)
    membership = sparse.csr_matrix((np.ones(num_samples), (cluster_ids, np.arange(num_samples))))  # [clusters, samples]
    word_counts = (membership @ has_word).sorted_indices()  # [clusters, words]

    keywords = []
    for row, size in zip(word_counts, np.bincount(cluster_ids), strict=True):
        shares = row.data / size
        scores = shares * np.log(1e-3 + shares / overall_shares[row.indices])
        best = np.argsort(-scores, kind="stable")[:_NUM_KEYWORDS]
        keywords.append([str(words[row.indices[index]]) for index in best if scores[index] > 0])
    return keywords


def _distinct_words(text: str) -> set[str]:
    return set(_WORD.findall(_SPECIAL_TOKEN.sub(" ", text).lower())) - ENGLISH_STOP_WORDS


def _default_num_clusters(num_samples: int) -> int:
    return min(max(round(math.sqrt(num_samples / 2)), 2), 150)


def _is_map_or_empty(folder: Path) -> bool:
    # The first file that a map writes is a layout. A `layouts/` folder alone proves nothing: a web site may have one.
    if any((folder / "layouts" / f"{kind}.npz").is_file() for kind in ("model", "sentence")):
        return True
    entries = [*folder.glob("*"), *folder.glob("layouts/*")]
    return all(entry.name.startswith(".") or entry == folder / "layouts" for entry in entries)
