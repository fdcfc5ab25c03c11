site_name: sparsetrain
site_description: Exact, complete and fast sparse training for PyTorch
strict: true
use_directory_urls: false # So that the site also opens from a folder, without a server.
hooks: [scripts/site_hooks.py]
watch: [README.md, conf, sparsetrain]

theme:
  name: material
  font: false # The theme would fetch its fonts from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  anchors: warn
  unrecognized_links: warn
  omitted_files: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 2
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_source: false

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
  - Experiments:
      - docs/experiments.md
      - docs/lineage.md
      - docs/methods.md
      - docs/oneshot.md
      - docs/data.md
      - docs/text.md
      - docs/models.md
      - docs/tasks.md
      - docs/own.md
      - docs/gpus.md
      - docs/replay.md
  - Many runs:
      - docs/sweeps.md
      - docs/runs.md
      - docs/reports.md
      - docs/sharing.md
  - Your own loop:
      - docs/library.md
      - docs/frameworks.md
      - docs/freezing.md
      - docs/structured.md
      - docs/kernels.md
      - docs/export.md
  - Evidence:
      - docs/papers.md
      - docs/results.md
  - API reference:
      - docs/api/library.md
      - docs/api/methods.md
      - docs/api/parts.md
      - docs/api/analysis.md
      - docs/api/runner.md
      - docs/api/deploy.md
  - Reference:
      - docs/formats.md
      - docs/limits.md
      - docs/architecture.md
