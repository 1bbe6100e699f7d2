site_name: prefetch
site_description: Exact, cheap input for JAX
theme: readthedocs
nav:
  - Guide: index.md
  - Recipes: recipes.md
  - Data in many files: files.md
  - Variable-length data: ragged.md
  - Devices: devices.md
  - Several hosts: hosts.md
  - Resume: resume.md
  - From jaxline, flax and tf.data: migrating.md
  - From torch: torch.md
  - Guarantees: guarantees.md
  - Speed: speed.md
  - API: api.md
  - Architecture: architecture.md
exclude_docs: "*.py"
markdown_extensions:
  - pymdownx.superfences
validation:
  anchors: warn
