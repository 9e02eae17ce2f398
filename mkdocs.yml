site_name: Starloom
site_dir: build/site
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]

theme:
  name: material
  font: false # it would come from another host
  icon: { logo: material/star-four-points }
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: black }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black }
extra:
  generator: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # the stubs describe the compiled modules
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_overloads: false
            docstring_options: { warn_unknown_params: true }
            filters:
              - "!^_"
              - "!^(using|host|is_amount|require_unchanged|with_count|core_counts|cores|in_total)$"

nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Guides:
      - arrays.md
      - linalg.md
      - tasks.md
      - threads.md
      - arrays-on-devices.md
      - devices.md
      - arrays-on-ranks.md
      - mpi.md
      - long-runs.md
      - traces.md
      - checking.md
      - scheduling.md
      - simulation.md
      - energy.md
      - validate.md
      - notebooks.md
      - from-dask.md
      - from-starpu.md
      - limits.md
  - Reference:
      - reference/api.md
      - reference/cli.md
      - reference/arrays.md
      - reference/linalg.md
      - reference/tasks.md
      - reference/arguments.md
      - reference/threads.md
      - reference/native.md
      - reference/devices.md
      - reference/mpi.md
      - reference/long-runs.md
      - reference/explain.md
      - reference/compare.md
      - reference/trace-files.md
      - reference/trace-format.md
      - reference/checking.md
      - reference/scheduling.md
      - reference/models.md
      - reference/simulation.md
      - reference/machine-files.md
      - reference/energy.md
      - reference/counters.md
      - reference/validate.md
      - reference/dask.md
      - reference/extending.md
      - benchmarks.md
  - Project:
      - repository/CHANGELOG.md
      - repository/CONTRIBUTING.md
      - architecture.md
      - design-notes.md
