PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/demo.done
	@$(BIN)/python -m trajectories.examples.dqn

test: .venv/dev.done
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: setup.cfg requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -c requirements-dev.txt -e ".[examples]"
	@touch $@

.venv/dev.done: setup.cfg requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[atari,minari,ray,sb3,testing]"
	@touch $@
