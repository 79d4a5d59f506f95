# `make docs` builds the manual into build/docs. `.venv/bin/mkdocs serve` previews it, with search.
site_name: Deepy
site_dir: build/docs
use_directory_urls: false  # so that the pages also open from disk

theme:
  name: readthedocs
  highlightjs: false  # the theme would fetch it from a CDN
  navigation_depth: 4
extra_css: [site.css]
extra_javascript: [site.js]

plugins:
  - search:
      min_search_length: 2  # for terms such as LR

# Under --strict, each warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Start:
      - quickstart.md
      - assistant.md
      - migration.md
      - configuration.md
  - Guides:
      - Pretrain:
          - data.md
          - training.md
          - checkpoints.md
          - monitoring.md
          - experiments.md
          - mup.md
      - Change the model:
          - experts.md
          - recurrent.md
          - long-context.md
          - extending.md
      - Fine-tune:
          - fine-tuning.md
          - lora.md
          - preferences.md
          - chat.md
      - Scale up:
          - doctor.md
          - scaling.md
          - planning.md
          - clusters.md
          - buckets.md
      - Use and analyse:
          - generation.md
          - hugging-face.md
          - inspect.md
          - data-map.md
  - Reference:
      - commands.md
      - keys.md
      - python.md
      - models.md
      - sample-order.md
      - performance.md
      - limits.md
  - Internals:
      - architecture.md
      - adding-an-objective.md
      - rehearsal.md
