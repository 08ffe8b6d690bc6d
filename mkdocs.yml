site_name: Flatout
strict: true
theme:
  name: readthedocs
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Manual:
      - run.md
      - optimizers.md
      - matrix-optimizers.md
      - sparse-coding.md
      - embedding.md
      - ops.md
      - padding.md
      - tuning.md
      - benchmarking.md
      - performance.md
      - migration.md
      - formats.md
  - Reference:
      - reference/flatout.md
      - reference/optim.md
      - reference/sparse-coding.md
      - reference/embedding.md
      - reference/ops.md
      - reference/padding.md
      - reference/bench.md
      - reference/compat.md
  - architecture.md
