# `mkdocs serve` shows the manual. Pages use no syntax beyond what GitHub renders.
site_name: pyshard
site_description: A fast PyTorch loader for WebDataset tar shards
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/
hooks: [tools/site_examples.py]
plugins: [search]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
nav:
  - Overview: index.md
  - install.md
  - tutorial.md
  - troubleshooting.md
  - How to:
      - how-to/imagenet.md
      - how-to/clip.md
      - how-to/diffusion.md
      - how-to/segmentation.md
      - how-to/audio-video.md
      - how-to/curation.md
      - how-to/writing.md
      - how-to/many-gpus.md
      - how-to/frameworks.md
      - how-to/ray.md
      - how-to/cloud.md
      - how-to/migration.md
  - Reference:
      - reference/api.md
      - reference/datasets.md
      - reference/transforms.md
      - reference/storage.md
      - reference/bad-data.md
      - reference/cli.md
      - reference/compat.md
      - reference/formats.md
  - Explanations:
      - explanation/order.md
      - explanation/performance.md
      - explanation/jpeg.md
      - architecture.md
