"""The steps of `deepy map`: load the scores, lay them out, write the map, and then filter, upload or serve it."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatron.datamap.filtering import check_destination, write_filtered
from megatron.datamap.layouts import LayoutCache, MapLayout
from megatron.datamap.report import Report, draw_picture
from megatron.datamap.samples import Baseline, load_saved_baseline, open_baseline, read_samples, save_baseline
from megatron.datamap.selection import FilterConditions, select_samples
from megatron.datamap.site import sample_table, write_site
from megatron.datamap.viewers import open_server, upload_to_nomic, viewer_files
from megatron.files import atomic_file
from megatron.jobs.scoring.folder import ScoreFolder
from megatron.messages import UserError, say

_DEFAULT_PORT = 5055
_NUM_PRINTED_CLUSTERS = 5


@dataclass(frozen=True)
class MapOptions:
    """The flags of `deepy map`, apart from the filter's conditions. Its `--help` describes them."""

    scores: Path
    output: Path | None = None
    baseline: Path | None = None
    no_baseline: bool = False
    layout: str | None = None
    sentence_model: str | None = None
    clusters: int | None = None
    filtered: Path | None = None
    upload_nomic: str | None = None
    public: bool = False
    serve: bool = False
    port: int | None = None


def build_map(options: MapOptions, conditions: FilterConditions) -> None:
    """Write a map's folder: `report.md`, `map.png`, `site/`, and the cached layouts."""
    viewer_files()  # fail on a wrong version of the viewer before the slow work
    scores = ScoreFolder(options.scores)
    output = options.output or Path(f"{os.path.abspath(options.scores)}-map")
    if output.resolve().is_relative_to(scores.path.resolve()):
        raise UserError(f"--output {output} lies among the scores, which Parquet readers take whole. Choose another.")
    if options.filtered:
        check_destination(scores, options.filtered)

    samples = read_samples(scores, _resolve_baseline(options, scores, output))
    layouts = LayoutCache(output, samples).layouts(options.layout, options.sentence_model, options.clusters)

    table = sample_table(samples, layouts)
    save_baseline(samples.baseline, output)
    write_site(samples, table, layouts, output / "site")
    draw_picture(samples, layouts, output / "map.png")
    with atomic_file(output / "report.md") as file:
        file.write(Report(samples).markdown(layouts).encode(errors="replace"))
    _print_top_clusters(layouts)
    say(f"{output}: report.md, map.png and site/, of {len(samples):,} samples")

    # Filter only now, so that a mistake in a condition never leaves a report whose clusters are not the cached ones.
    if options.filtered:
        say(write_filtered(scores, select_samples(conditions, samples, layouts), options.filtered))
    if options.upload_nomic:
        say(upload_to_nomic(samples, table, options.upload_nomic, options.public))
    if options.serve:
        _serve(output / "site", _DEFAULT_PORT if options.port is None else options.port)
    else:
        say(f"To open the map, add --serve, or give {shlex.quote(str(output / 'site'))} to any web server.")


def _resolve_baseline(options: MapOptions, scores: ScoreFolder, output: Path) -> Baseline | None:
    if options.baseline:
        return open_baseline(options.baseline, scores)
    if options.no_baseline:
        return None
    return load_saved_baseline(output, scores)


def _print_top_clusters(layouts: Sequence[MapLayout]) -> None:
    for layout in layouts:
        say(f"Highest loss in the {layout.kind} layout, of {len(layout.clusters)} clusters:")
        for cluster in layout.clusters[:_NUM_PRINTED_CLUSTERS]:
            say(f"  {cluster.loss:7.3f}  {cluster.label(6)} ({len(cluster.members):,} samples)")


def _serve(site: Path, port: int) -> None:
    with open_server(site, port) as server, suppress(KeyboardInterrupt):
        say(f"The map is at http://127.0.0.1:{server.server_port}/ until Ctrl-C.")
        server.serve_forever()
