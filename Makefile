# Each target first sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests' arrays are small, and the test runners already use every core.
export OMP_NUM_THREADS = 1
export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test lint lit pytest docs install-test clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: lint lit pytest

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fuser

lit: $(VENV)/.installed-for-tests
	$(BIN)/lit --succinct --verbose test/lit

pytest: $(VENV)/.installed-for-tests
	$(BIN)/pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal

docs: $(VENV)/.installed
	$(BIN)/python -m fuser.tools.reference docs/reference

install-test:
	bash test/install.sh $(PYTHON)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-for-tests: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@ $(VENV)/.installed
