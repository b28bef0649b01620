site_name: trajectories
theme: readthedocs
use_directory_urls: false
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions: [tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            inherited_members: true
            filters:  # the inner methods, as in tests/test_package.py
              - "!^_|part|stream_|_stream|^run_"
              - "!^(allocator|check_replaced|draft_batch|eligible_mass|follow_clients|form|from_arguments)$"
              - "!^(is_learning|leaves_host|make_column|meet_sampler|owed|select_starts|send_ahead|show_stacks)$"
              - "!^(study|tally|taught)$"
            merge_init_into_class: true
            show_bases: false
            show_source: false
            show_root_heading: true
            docstring_section_style: list
nav:
  - index.md
  - concepts.md
  - samplers.md
  - recipes.md
  - traces.md
  - transforms.md
  - saving.md
  - threads.md
  - integrations.md
  - robots.md
  - examples.md
  - checking.md
  - performance.md
  - architecture.md
  - api.md
  - reference.md
