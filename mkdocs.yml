site_name: prefetch
site_description: Exact, cheap input for JAX
theme: readthedocs
nav:
  - Guide: index.md
  - Recipes: recipes.md
  - Topics:
      - Datasets: datasets.md
      - Pipelines: pipelines.md
      - Data in many files: files.md
      - Variable-length data: ragged.md
      - Devices: devices.md
      - Several hosts: hosts.md
      - Resume: resume.md
  - Moving here:
      - From torch: torch.md
      - From jaxline, flax and tf.data: migrating.md
      - From an earlier release: changelog.md
  - Reference:
      - Guarantees: guarantees.md
      - Speed: speed.md
      - API reference: api.md
  - Inside:
      - Architecture: architecture.md
      - The format of a state: format.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
# `make docs` is strict, so each of these fails it.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
