# Needs only Python 3.11+ and make. Paths stay relative, so the clone's own may hold spaces.

PYTHON ?= python3
BIN := .venv/bin
SOURCE := activities compiler runtime schemas starter workflows worker.py
# Many tests wait for Temporal's timeouts, so four processes fill two cores. Each runs a server of its own.
JOBS ?= 4
PYTEST := $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal

# The tests start hundreds of processes, which would spend most of their time compiling imports.
unexport PYTHONDONTWRITEBYTECODE
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: help demo down test test-long test-ui lint conformance test-live chaos bench bench-batch bench-recovery docs temporal

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

demo: .venv/installed ## Watch a run survive a killed worker; needs no model or key
	@$(BIN)/python examples/demo.py
	@printf '\n%s\n' 'Stop the Temporal server and its worker with: make down'

down: .venv/installed ## Stop the demo's server and worker
	cd examples && ../$(BIN)/chainwright down

test: temporal ## Run the quick tests, on a real Temporal server with a scripted model
	$(PYTEST) --ignore tests/ui

test-long: temporal ## Run the tests that wait for timeouts or start many processes
	$(PYTEST) --ignore tests/ui -m 'long and not alone'
	$(BIN)/pytest --ignore tests/ui -m alone

test-ui: temporal ## Drive the Temporal web UI in Chromium, which must be on PATH
	$(BIN)/pytest tests/ui

lint: .venv/installed-dev ## Check style, types and imports
	@rm -rf .venv/source && mkdir -p .venv/source/chainwright && touch .venv/source/chainwright/__init__.py
	@ln -s $(addprefix ../../../,$(SOURCE)) .venv/source/chainwright
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/basedpyright --pythonpath $(BIN)/python
	PYTHONPATH=.venv/source $(BIN)/lint-imports --no-cache --no-logo

conformance: temporal ## Run the recorded cases, or those in CONFORMANCE_DIR
	@PYTHONPATH=tests $(BIN)/python -c "import sys; from support.cases import FOLDER, chain_cases, line_cases; \
	chain_cases() or line_cases('templates.jsonl') or line_cases('durations.jsonl') or line_cases('kerf.jsonl') or \
	sys.exit(f'{FOLDER} has no cases in chains/*.json, templates.jsonl, durations.jsonl or kerf.jsonl')"
	$(PYTEST) tests/conformance

test-live: temporal ## Set up a small real model in .live/ and run chains through it
	$(BIN)/python tests/live/real_model.py
	$(BIN)/pytest -m live tests/live

chaos: temporal ## Kill workers, tools and the server among runs, and verify them; takes SEED, RUNS, KILLS, PARTITIONS and STORE=s3
	PYTHONPATH=tests $(BIN)/python -m chaos $(SEED:%=--seed=%) $(RUNS:%=--runs=%) $(KILLS:%=--kills=%) \
	$(PARTITIONS:%=--partitions=%) $(STORE:%=--store=%)

bench: temporal ## Measure against other engines, and exit with 1 on a missed target; takes PARTS and ROUNDS
	PYTHONPATH=tests $(BIN)/python benchmarks/main.py $(PARTS) $(ROUNDS:%=--rounds=%)

bench-batch: temporal ## Watch the memory of a batch of 10,000 lines
	PYTHONPATH=tests $(BIN)/python benchmarks/main.py batch-memory

bench-recovery: temporal ## Time how long runs are stalled after their worker is killed
	PYTHONPATH=tests $(BIN)/python benchmarks/recovery.py

docs: .venv/installed-dev ## Write the command reference and the JSON Schema files from the code
	$(BIN)/python tests/support/command_reference.py
	$(BIN)/chainwright schema chain > schemas/task-chain.schema.json
	$(BIN)/chainwright schema policy > schemas/policy.schema.json
	$(BIN)/chainwright schema task > schemas/uim-task.schema.json

# Fetched first, so that no test spends its time limit on the download.
temporal: .venv/installed-dev
	@$(BIN)/python -c "from chainwright.runtime.settings import Settings; \
	from chainwright.starter.embedded.binary import temporal_binary; temporal_binary(Settings(), print)"

.venv/installed: pyproject.toml | $(BIN)/pip
	@echo 'Installing Chainwright into .venv'
	@$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	@echo 'Installing Chainwright and its development tools into .venv'
	@$(BIN)/pip install --quiet --editable '.[dev]'
	@touch .venv/installed $@

$(BIN)/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	echo "Chainwright needs Python 3.11 or later, and $(PYTHON) is $$("$(PYTHON)" -V 2>&1 | grep ^Python || echo missing)."; \
	echo 'Name another one, as in: make $(MAKECMDGOALS) PYTHON=python3.12'; exit 1; } >&2
	"$(PYTHON)" -m venv .venv
