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
        lines.append(f"  {name}: loss {total / counted:.4f} over {counted:,.0f} tokens of {samples:,.0f} samples")
    length = scores.manifest.options["max_length"]
    remarks = [
        (counts["cut"], f"Cut to {length:,} tokens: {counts['cut']:,} samples by {counts['cut_tokens']:,} tokens"),
        (counts["uncounted"], f"No token to count, so no loss: {counts['uncounted']:,} samples"),
        (counts["not_finite"], f"The loss is not finite: {counts['not_finite']:,} samples"),
        (bad_records, f"Left out: {bad_records:,} bad records"),
    ]
    return "\n".join([*lines, *(remark for count, remark in remarks if count)])
