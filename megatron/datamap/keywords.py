"""The words that set each cluster apart."""

import re
from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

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
