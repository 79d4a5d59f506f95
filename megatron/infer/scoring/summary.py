"""What `deepy score` says when it is done."""

from collections import Counter, defaultdict

import numpy as np

from megatron.infer.scoring.folder import ScoreFolder


def summarise(scores: ScoreFolder, bad_records: int) -> str:
    counts: Counter[str] = Counter()
    splits: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for table in scores.tables(["split", "token_count", "counted_tokens", "cut_tokens", "loss"]):
        split, tokens, counted, cut, loss = (column.to_numpy() for column in table.columns)
        counts.update(
            tokens=int(tokens.sum()),
            cut=int((cut > 0).sum()),
            cut_tokens=int(cut.sum()),
            uncounted=int((counted == 0).sum()),
            not_finite=int(((counted > 0) & ~np.isfinite(loss)).sum()),
        )
        for name in dict.fromkeys(split[counted > 0]):
            rows = (split == name) & (counted > 0)
            splits[name] += rows.sum(), counted[rows].sum(), loss[rows].astype(np.float64) @ counted[rows]
    lines = [f"{scores.path}: {scores.samples:,} samples, {counts['tokens']:,} tokens"]
    for name, (samples, counted, total) in splits.items():
        over = f"  {name}: loss {total / counted:.4f} over {counted:,.0f} tokens of {samples:,.0f} samples"
        lines.append(_describe_pairs(scores, name) if scores.manifest.has_pairs else over)
    length = scores.manifest.options["max_length"]
    remarks = [
        (counts["cut"], f"Cut to {length:,} tokens: {counts['cut']:,} samples by {counts['cut_tokens']:,} tokens"),
        (counts["uncounted"], f"No token to count, so no loss: {counts['uncounted']:,} samples"),
        (counts["not_finite"], f"The loss is not finite: {counts['not_finite']:,} samples"),
        (bad_records, f"Left out: {bad_records:,} bad records"),
    ]
    return "\n".join([*lines, *(remark for count, remark in remarks if count)])


def _describe_pairs(scores: ScoreFolder, split: str) -> str:
    splits, loss, margin = (column.to_numpy() for column in scores.read(["split", "loss", "margin"]).columns)
    rows = (splits == split) & np.isfinite(loss)
    figures = (
        f"loss {loss[rows].mean():.4f}, margin {margin[rows].mean():.4f}, accuracy {(margin[rows] > 0).mean():.1%}"
    )
    return f"  {split}: {figures} over {rows.sum():,} pairs"
