site_name: Plait
site_description: Typed graphs of plain functions for LLM applications and agents
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

nav:
  - index.md
  - Graphs: [graphs.md, running.md, streams.md]
  - Durability: [durability.md, stores.md, stored-values.md, stored-format.md]
  - Watching: [watching.md, middleware.md, drawing.md]
  - Components: [models.md, tools.md, retrieval.md]
  - Agents: [agents.md, conversations.md]
  - Operating: [cli.md, serving.md, deployment.md]
  - Coming from: [from-langgraph.md, from-eino.md]
  - Project: [reference.md, benchmarks.md, architecture.md]

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
