PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet -c requirements/constraints.txt
SOURCES := pyproject.toml setup.py megatron/data/helpers.cpp $(wildcard requirements/*.txt)
TESTED_EXTRAS := dev,data,datasets,eval,map,plot,score,tiktoken,wandb
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

.PHONY: quickstart install lint test test-extended

quickstart: install
	$(BIN)/python deepy.py train.py --conf_dir configs tiny.yml
	$(BIN)/python tools/ckpts/convert_neox_to_hf.py --input_dir runs/tiny --output_dir runs/tiny-hf
	$(BIN)/python deepy.py generate --model runs/tiny-hf --prompt "Elizabeth was" --set temperature=0.7

install: .venv/.installed

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/.installed-dev
	$(PYTEST)

test-extended: .venv/.installed-dev
	$(PYTEST) -m extended

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(SOURCES) | $(BIN)/python
	$(PIP_INSTALL) --editable .
	touch $@

.venv/.installed-dev: $(SOURCES) | $(BIN)/python
	$(PIP_INSTALL) --no-compile --editable ".[$(TESTED_EXTRAS)]"
	touch $@ .venv/.installed
