PYTHON ?= python3
EXTRAS ?= gpu,dev
JOBS ?= 2
BIN := .venv/bin
READY := .venv/.ready-$(EXTRAS)
PYTEST := $(BIN)/python -m pytest --nbval -q

.PHONY: lab setup test test-topic test-oldest test-libraries test-links lint record draft preview bench mutate site

lab: $(READY)
	$(BIN)/python -m torchbook lab $(LAB_FLAGS)

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Torchbook needs Python 3.11 or later: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch '$@'

lint: $(READY)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

# tests/book/test_copied_recipes.py runs every recipe test on a copy, so they need no second run.
test: lint
	$(PYTEST) -n $(JOBS) --dist loadscope -m 'gpu or not recipe' $(PYTEST_FLAGS)

test-topic: $(READY)
	$(if $(TOPIC),,$(error Name one: make test-topic TOPIC=masked_select))
	$(PYTEST) -k '$(TOPIC)' $(PYTEST_FLAGS)

# The oldest release that pyproject.toml allows of each dependency, in an environment of its own.
test-oldest:
	$(PYTHON) -m venv --clear build/oldest
	build/oldest/bin/pip install uv
	build/oldest/bin/uv pip install --python build/oldest --resolution lowest-direct \
		--editable '.[cpu,pretrained]' 'pytest>=8.4'
	build/oldest/bin/python -m pytest -q $(or $(PYTEST_FLAGS),tests/recipes)

# The errors of libraries that the book does not otherwise need, in an environment of their own.
test-libraries:
	test -x build/libraries/bin/pip || $(PYTHON) -m venv build/libraries
	build/libraries/bin/pip install --constraint constraints.txt --editable '.[cpu,dev,libraries]'
	build/libraries/bin/python -m tools.run_causes --libraries

test-links: $(READY)
	$(BIN)/python -m tools.site.outside_links

record: $(READY)
	$(BIN)/python -m tools.record $(TOPIC)

draft: $(READY)
	$(BIN)/python -m tools.record --draft $(TOPIC)

preview: $(READY)
	$(BIN)/python -m tools.preview $(TOPIC)
	$(BIN)/python -m tools.preview --dark $(TOPIC)

mutate: $(READY)
	$(BIN)/python -m tools.mutate $(TOPIC) $(MUTATE_FLAGS)

site: $(READY)
	$(BIN)/python -m tools.site

bench:
	$(MAKE) setup EXTRAS=$(EXTRAS),bench
	$(BIN)/python -m benchmarks $(TOPIC)
