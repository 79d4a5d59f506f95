"""The steps of `deepy map`."""

import argparse
import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from megatron.infer.datamap.clusters import Layout
from megatron.infer.datamap.filtering import check_destination, write_filtered
from megatron.infer.datamap.layouts import MapFolder
from megatron.infer.datamap.picture import draw_picture
from megatron.infer.datamap.report import Report
from megatron.infer.datamap.samples import Samples, read_samples
from megatron.infer.datamap.server import open_server
from megatron.infer.datamap.site import sample_table, viewer_files, write_site
from megatron.infer.datamap.upload import upload_to_nomic
from megatron.infer.scoring.folder import ScoreFolder, replacing
from megatron.messages import UserError

_DEFAULT_PORT = 5055
_CLUSTERS_SHOWN = 5


def make_map(arguments: argparse.Namespace) -> None:
    viewer_files()
    scores = ScoreFolder(arguments.scores)
    samples = read_samples(scores, arguments.baseline and ScoreFolder(arguments.baseline))
    output = arguments.output or Path(f"{os.path.abspath(arguments.scores)}-map")
    if output.resolve().is_relative_to(scores.path.resolve()):
        raise UserError(f"--output {output} lies among the scores, which Parquet readers take whole. Choose another.")
    if arguments.filtered:
        check_destination(scores, arguments.filtered)
    layouts = MapFolder(output, samples).layouts(arguments.layout, arguments.sentence_model, arguments.clusters)
    keep = _choose(arguments, samples, layouts) if arguments.filtered else None

    table = sample_table(samples, layouts)
    write_site(table, layouts, output / "site")
    draw_picture(samples, layouts, output / "map.png")
    with replacing(output / "report.md") as file:
        file.write(Report(samples).markdown(layouts).encode(errors="replace"))
    for layout in layouts:
        print(f"Highest loss in the {layout.kind} layout, of {len(layout.clusters)} clusters:")
        for cluster in layout.clusters[:_CLUSTERS_SHOWN]:
            print(f"  {cluster.loss:7.3f}  {cluster.label(6)} ({len(cluster.members):,} samples)")
    print(f"{output}: report.md, map.png and site/, of {len(samples):,} samples")

    if keep is not None:
        print(write_filtered(scores, keep, arguments.filtered))
    if arguments.upload_nomic:
        print(upload_to_nomic(samples, table, arguments.upload_nomic, arguments.public))
    if arguments.serve:
        _serve(output / "site", _DEFAULT_PORT if arguments.port is None else arguments.port)
    else:
        print(f"To open the map, add --serve, or give {shlex.quote(str(output / 'site'))} to any web server.")


def _choose(arguments: argparse.Namespace, samples: Samples, layouts: Sequence[Layout]) -> np.ndarray:
    """For each row of the scores, whether it meets every condition. One without a loss meets none."""
    loss = samples.column("loss")
    chosen = np.ones(len(samples), bool)
    if arguments.min_loss is not None:
        chosen &= loss >= arguments.min_loss
    if arguments.max_loss is not None:
        chosen &= loss <= arguments.max_loss
    if arguments.keep_clusters:
        chosen &= _members(arguments.keep_clusters, layouts, "Keeping")
    if arguments.drop_clusters:
        chosen &= ~_members(arguments.drop_clusters, layouts, "Dropping")
    if not chosen.any():
        raise UserError(f"No sample meets the conditions. Losses run from {loss.min():.3f} to {loss.max():.3f}.")
    keep = samples.shown.copy()
    keep[samples.shown] = chosen
    return keep


def _members(names: Sequence[str], layouts: Sequence[Layout], action: str) -> np.ndarray:
    clusters = {cluster.name: cluster for layout in layouts for cluster in layout.clusters}
    members = np.zeros(len(layouts[0].points), bool)
    for name in " ".join(names).replace(",", " ").upper().split():
        if name not in clusters:
            known = " and ".join(f"{layout.clusters[0].name} to {layout.clusters[-1].name}" for layout in layouts)
            raise UserError(f"There is no cluster {name}. The map has {known}.")
        print(f"{action} {clusters[name].label(6)} ({len(clusters[name].members):,} samples)")
        members[clusters[name].members] = True
    return members


def _serve(site: Path, port: int) -> None:
    with open_server(site, port) as server, suppress(KeyboardInterrupt):
        print(f"The map is at http://127.0.0.1:{server.server_port}/ until Ctrl-C.", flush=True)
        server.serve_forever()
