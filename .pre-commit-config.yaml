default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-commit]
      - id: test
        name: tests
        entry: make test
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
