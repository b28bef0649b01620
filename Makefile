PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs bench gpu

demo: .venv/demo.done
	@$(BIN)/python -m trajectories.examples.dqn

test: .venv/dev.done
	$(BIN)/python -m pytest -n 2 --dist loadgroup

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev.done
	$(BIN)/mkdocs build --strict

# On a machine with CUDA: the device stage's speed, and the tests that skip without it.
gpu: .venv/dev.done
	$(BIN)/python -m benchmarks.device --device cuda
	$(BIN)/python -m pytest -q -m cuda tests/transforms

# The peers get an environment of their own, so that the tests need none of them.
bench: .venv-bench/done
	for name in compare scaling end_to_end memory checkpoints device; do \
		.venv-bench/bin/python -m benchmarks.$$name || exit; \
	done

.venv-bench/done: setup.cfg requirements-dev.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -c requirements-dev.txt -r benchmarks/requirements.txt -e ".[examples]"
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: setup.cfg requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -c requirements-dev.txt -e ".[examples]"
	@touch $@

.venv/dev.done: setup.cfg requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[atari,minari,ray,sb3,testing]"
	@touch $@
