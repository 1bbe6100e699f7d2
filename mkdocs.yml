site_name: prefetch
site_description: Exact, cheap input for JAX
theme: readthedocs
nav:
  - Guide: index.md
  - From jaxline, flax and tf.data: migrating.md
  - From torch: torch.md
  - Devices: devices.md
  - Variable-length data: ragged.md
  - Resume: resume.md
  - Several hosts: hosts.md
  - Guarantees: guarantees.md
  - Speed: speed.md
  - API: api.md
  - Architecture: architecture.md
markdown_extensions:
  - pymdownx.superfences
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
