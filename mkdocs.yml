site_name: jaxscatter
site_description: Scatter, gather and segment operations for JAX
site_dir: build/site
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [README.md, jaxscatter, notebooks]

nav:
  - Home: index.md
  - Guide:
      - Accelerating whole functions: accelerate.md
      - Semantics: semantics.md
      - Explaining a call: explain.md
      - Devices and sharding: devices.md
      - Porting: porting.md
      - ONNX: onnx.md
      - Sharp bits: sharp-bits.md
      - Performance: performance.md
  - Notebooks:
      - notebooks/tour.md
      - notebooks/gradients.md
      - notebooks/graph-attention.md
      - notebooks/deposit.md
  - API reference:
      - jaxscatter: reference.md
  - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # so that no page loads anything from another site
  features: [navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light }
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options:
              # Arguments that mean the same share a line, which names no single parameter.
              warn_unknown_params: false
              warn_missing_types: false
            heading_level: 3
            line_length: 80
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
