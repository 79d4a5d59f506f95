"""The steps of `deepy map`."""

import argparse
import os
import shlex
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from megatron.datamap.filtering import check_destination, write_filtered
from megatron.datamap.layouts import LayoutCache
from megatron.datamap.report import Report, draw_picture
from megatron.datamap.samples import Baseline, load_saved_baseline, open_baseline, read_samples, save_baseline
from megatron.datamap.selection import FilterConditions, select_samples
from megatron.datamap.site import sample_table, write_site
from megatron.datamap.viewers import open_server, upload_to_nomic, viewer_files
from megatron.files import atomic_file
from megatron.jobs.scoring.folder import ScoreFolder
from megatron.messages import UserError, say

_DEFAULT_PORT = 5055
_CLUSTERS_SHOWN = 5


def make_map(arguments: argparse.Namespace) -> None:
    viewer_files()
    scores = ScoreFolder(arguments.scores)
    output = arguments.output or Path(f"{os.path.abspath(arguments.scores)}-map")
    if output.resolve().is_relative_to(scores.path.resolve()):
        raise UserError(f"--output {output} lies among the scores, which Parquet readers take whole. Choose another.")
    if arguments.filtered:
        check_destination(scores, arguments.filtered)
    samples = read_samples(scores, _baseline(arguments, scores, output))
    layouts = LayoutCache(output, samples).layouts(arguments.layout, arguments.sentence_model, arguments.clusters)

    table = sample_table(samples, layouts)
    save_baseline(samples.baseline, output)
    write_site(samples, table, layouts, output / "site")
    draw_picture(samples, layouts, output / "map.png")
    with atomic_file(output / "report.md") as file:
        file.write(Report(samples).markdown(layouts).encode(errors="replace"))
    for layout in layouts:
        say(f"Highest loss in the {layout.kind} layout, of {len(layout.clusters)} clusters:")
        for cluster in layout.clusters[:_CLUSTERS_SHOWN]:
            say(f"  {cluster.loss:7.3f}  {cluster.label(6)} ({len(cluster.members):,} samples)")
    say(f"{output}: report.md, map.png and site/, of {len(samples):,} samples")

    # Only now, so that a mistake in a condition never leaves the report with other clusters than the kept ones.
    if arguments.filtered:
        conditions = FilterConditions(
            **{field.name: getattr(arguments, field.name) for field in fields(FilterConditions)}
        )
        say(write_filtered(scores, select_samples(conditions, samples, layouts), arguments.filtered))
    if arguments.upload_nomic:
        say(upload_to_nomic(samples, table, arguments.upload_nomic, arguments.public))
    if arguments.serve:
        _serve(output / "site", _DEFAULT_PORT if arguments.port is None else arguments.port)
    else:
        say(f"To open the map, add --serve, or give {shlex.quote(str(output / 'site'))} to any web server.")


def _baseline(arguments: argparse.Namespace, scores: ScoreFolder, output: Path) -> Baseline | None:
    if arguments.baseline:
        return open_baseline(arguments.baseline, scores)
    return None if arguments.no_baseline else load_saved_baseline(output, scores)


def _serve(site: Path, port: int) -> None:
    with open_server(site, port) as server, suppress(KeyboardInterrupt):
        say(f"The map is at http://127.0.0.1:{server.server_port}/ until Ctrl-C.")
        server.serve_forever()
