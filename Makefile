PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo mutants races test test-lowest test-lowest-core lint docs bench bench-robots gpu

demo: .venv/demo.done
	@$(BIN)/python -m trajectories.examples.dqn

test: .venv/dev.done
	$(BIN)/python -m pytest -n 2 --dist loadgroup

# A million pushes of each race, and again with malloc unmapping whatever is freed.
races: .venv/dev.done
	RACE_PUSHES=1000000 $(BIN)/python -m pytest -o faulthandler_timeout=0 tests/test_races.py
	RACE_PUSHES=1000000 MALLOC_MMAP_THRESHOLD_=131072 \
		$(BIN)/python -m pytest -o faulthandler_timeout=0 tests/test_races.py

# Small changes to the kernels, each of which must fail a test or be explained in tests/mutants.txt.
mutants: .venv/dev.done
	$(BIN)/python -m tests.mutants

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/dev.done
	$(BIN)/mkdocs build --strict

# On a machine with CUDA, with a PYTHON that is there already. It installs nothing.
CUDA_TESTS = $(shell grep -rl --include='test_*.py' 'mark\.cuda' tests)
with = @if $(PYTHON) -c "$(foreach name,$(1),import $(name);)" 2>/dev/null; then $(2); \
	else echo "Skipped tests that need $(1), some of which $(PYTHON) lacks."; fi
gpu:
	$(PYTHON) -m trajectories check --device cuda
	$(call with,pytest hypothesis,$(PYTHON) -m pytest -q -m cuda $(filter-out tests/examples/%,$(CUDA_TESTS)))
	$(call with,pytest hypothesis tqdm,$(PYTHON) -m pytest -q -m cuda $(filter tests/examples/%,$(CUDA_TESTS)))
	$(PYTHON) -m benchmarks.device --device cuda
	$(PYTHON) -m benchmarks.device_traces --device cuda

# The peers get an environment of their own, so that the tests need none of them.
# FLAGS="--state 84x84 --dtype uint8" sets us beside them on that shape, and runs nothing else.
BENCHMARKS := compare pipelines end_to_end tasks scaling start_up memory saving compression device_traces actors
bench: .venv-bench/done
	for name in $(if $(FLAGS),compare,$(BENCHMARKS)); do \
		.venv-bench/bin/python -m benchmarks.$$name $(FLAGS) || exit; \
	done

.venv-bench/done: setup.cfg requirements-dev.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	grep -v ^pandas requirements-dev.txt > .venv-bench/pins.txt  # Tianshou needs an older one
	.venv-bench/bin/pip install -q -c .venv-bench/pins.txt -r benchmarks/requirements.txt -e ".[examples,testing]"
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: setup.cfg requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -c requirements-dev.txt -e ".[examples]"
	@touch $@

.venv/dev.done: setup.cfg requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[atari,jpeg,lerobot,minari,ray,robomimic,sb3,testing]"
	@touch $@

# Every "name>=version" of setup.cfg, as an exact version.
LOWEST := $(shell sed -n 's/^ *\([a-z0-9-]*\).*>=\([0-9.]*\)$$/\1==\2/p' setup.cfg | grep -v ^python)
CORE_LOWEST := $(filter numba% numpy% gymnasium%,$(LOWEST))
CORE_TESTS := tests/traces/test_push.py tests/traces/test_prioritized.py tests/samplers/test_windows.py \
	tests/checkpoints/test_round_trip.py tests/integrations/gymnasium/test_record.py
TEST_TOOLS := $(shell grep -E '^(ipykernel|nbclient|pytest|safetensors)' requirements-dev.txt)

# Every test, on the lowest version of everything that setup.cfg allows. Minari, JAX, zarr and the pickled
# fixtures need numpy 2, so the tests that use those, or a library that is no extra, come second. So does
# the state machine, which the lowest Hypothesis takes many minutes over.
# torch is the lowest that every feature works with; test-oldest has the lowest of all.
TORCH := torch==2.12
SECOND := minari or page_on_robots or the_readme or integrations.md or public_surface or released or jax or dataframe or any_mapping
SECOND += or only_public_names or state_machine
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install -q $(filter-out minari% torch%,$(LOWEST)) $(TORCH) $(TEST_TOOLS) -e .
	.venv-lowest/bin/python -m pytest -n 2 --dist loadgroup -k "not ($(SECOND))" \
		--ignore tests/integrations/test_minari.py
	.venv-lowest/bin/pip install -q --upgrade $(filter minari%,$(LOWEST)) $(TORCH) numpy==2.0 \
		h5py hypothesis jax matplotlib pandas tensordict zarr
	.venv-lowest/bin/python -m pytest -k "$(SECOND)"

# The core's tests, on the lowest numba, numpy and Gymnasium. The rest is borrowed from .venv.
test-lowest-core: .venv-lowest-core/done
	.venv-lowest-core/bin/python -m pytest $(CORE_TESTS)

.venv-lowest-core/done: .venv/dev.done
	$(PYTHON) -m venv --clear .venv-lowest-core
	.venv-lowest-core/bin/pip install -q $(CORE_LOWEST)
	echo "$(CURDIR)"/.venv/lib/python*/site-packages > $$(echo .venv-lowest-core/lib/python*/site-packages)/dev.pth
	@touch $@

# The core's tests elsewhere. micromamba fetches each Python, and uv its packages, into $(ENVS).
.PHONY: test-oldest test-newest test-free-threaded test-wine
ENVS ?= .venvs
UV := $(ENVS)/uv/bin/uv
ELSEWHERE := $(filter-out tests/integrations/%,$(CORE_TESTS)) tests/test_races.py \
	tests/checkpoints/test_mapped.py $(patsubst %,tests/traces/test_%.py,compression exactness spellings)
TOOLS := $(shell grep -E '^(hypothesis|pytest|tqdm)==' requirements-dev.txt)
OLDEST := $(filter numba% numpy% torch%,$(LOWEST))

define check_and_test
	$(1) -m trajectories check $(2)
	$(1) -m pytest $(ELSEWHERE) $(2)
endef

test-oldest: $(ENVS)/oldest/done $(UV)
	$(UV) pip install -q -p $(<D)/bin/python $(OLDEST) $(TOOLS)
	$(call check_and_test,$(<D)/bin/python)

test-newest test-free-threaded: test-%: $(ENVS)/%/done $(UV)
	$(UV) pip install -q -p $(<D)/bin/python --upgrade numba numpy torch $(TOOLS)
	$(call check_and_test,$(<D)/bin/python)

# With numpy 1.26, whose integers have 32 bits on Windows unless told otherwise.
test-wine: export WINEPREFIX := $(abspath $(ENVS))/wine-prefix
test-wine: export WINEDEBUG := -all
# With Wine's own C++ runtime torch corrupts the heap, and after a crash Wine waits in its debugger.
test-wine: export WINEDLLOVERRIDES := msvcp140,vcruntime140,vcruntime140_1=n;winedbg.exe=d
# torch's OpenMP would ask for what Wine lacks, and Python under Wine cannot write to a redirected file.
test-wine: export KMP_AFFINITY := disabled
test-wine: SHELL := bash
test-wine: .SHELLFLAGS := -o pipefail -c
test-wine: $(ENVS)/wine/done $(UV)
	$(UV) pip install -q --python-platform windows --python-version 3.11 \
		--target $(<D)/Lib/site-packages $(OLDEST) $(TOOLS)
	$(call check_and_test,wine $(<D)/python.exe,</dev/null 2>&1 | cat)

# Beside LeRobot, which needs a newer Python and FFmpeg. PUSHT is that dataset's folder.
bench-robots: $(ENVS)/lerobot/done $(UV) .venv/dev.done
	$(UV) pip install -q -p $(<D)/bin/python "lerobot[dataset]==0.7.1"
	$(UV) pip install -q -p $(<D)/bin/python --no-deps sk-video==1.1.10
	$(BIN)/python -m benchmarks.robots --python $(<D)/bin/python --pusht $(PUSHT)

$(ENVS)/lerobot/done: SPEC := python=3.12 ffmpeg=7
$(ENVS)/oldest/done: SPEC := python=3.11
$(ENVS)/newest/done: SPEC := python=3.14 python-gil
$(ENVS)/free-threaded/done: SPEC := python=3.14 python-freethreading
$(ENVS)/wine/done: SPEC := python=3.11 --platform win-64
$(ENVS)/%/done:
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge $(SPEC)
	@touch $@

$(UV):
	$(PYTHON) -m venv $(ENVS)/uv
	$(ENVS)/uv/bin/pip install -q uv
