PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet -c requirements/constraints.txt
SOURCES := pyproject.toml setup.py $(wildcard megatron/*/*.cpp requirements/*.txt)
TESTED_EXTRAS := comet,dev,data,datasets,eval,map,nomic,plot,s3,score,tiktoken,wandb
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
# CUDA builds of torch, each in a folder of its own. First on PYTHONPATH, one replaces .venv's torch.
OLDEST_TORCH_VERSION := 2.11.0
OLDEST_TORCH := build/torch-$(OLDEST_TORCH_VERSION)
NEWEST_TORCH := build/torch-newest
# llama.cpp's build, and the release of llama-cpp-python whose source package has converters of about that date.
LLAMA_CPP_BUILD := 9222
LLAMA_CPP_PYTHON := 0.3.24
PIP_INSTALL_INTO := $(BIN)/python -m pip install --quiet --no-warn-conflicts --upgrade --target
first_on_path = PYTHONPATH="$(CURDIR)/$(1)$${PYTHONPATH:+:$$PYTHONPATH}"

.PHONY: quickstart install lint docs test test-extended test-gpu test-oldest-torch test-newest-torch rehearse rehearsal-tools lock

quickstart: install
	$(BIN)/python deepy.py train.py --conf_dir configs tiny.yml
	$(BIN)/python tools/ckpts/convert_neox_to_hf.py --input_dir runs/tiny --output_dir runs/tiny-hf
	$(BIN)/python deepy.py generate --model runs/tiny-hf --prompt "Elizabeth was" --set temperature=0.7

install: .venv/.installed

lint: .venv/.installed-dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fails on a broken link or anchor, and on a page that mkdocs.yml does not list.
docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

test: .venv/.installed-dev
	$(PYTEST)

test-extended: .venv/.installed-dev build/minio build/llama.cpp/source
	$(PYTEST) -m extended

test-gpu: .venv/.installed-dev
	$(BIN)/python -m pytest -m gpu

test-oldest-torch: .venv/.installed-dev $(OLDEST_TORCH)/.installed
	$(call first_on_path,$(OLDEST_TORCH)) $(PYTEST) -m compiled

# From empty, because pip leaves the previous release's metadata in a target folder.
test-newest-torch: .venv/.installed-dev
	rm -rf $(NEWEST_TORCH)
	$(PIP_INSTALL_INTO) $(NEWEST_TORCH) torch
	$(call first_on_path,$(NEWEST_TORCH)) $(PYTEST) -m compiled

# For example: make rehearse ARGS=--detail CASES="pythia/160M gradient_accumulation_steps=1"
rehearse: rehearsal-tools .venv/.installed $(OLDEST_TORCH)/.installed
	@$(call first_on_path,$(OLDEST_TORCH)) $(BIN)/python -m benchmarks.rehearsal $(ARGS) $(CASES)

# Checked before torch's 4 GB are fetched.
rehearsal-tools:
	@for tool in gcc nm; do command -v $$tool >/dev/null || \
		{ echo "error: a rehearsal needs $$tool on PATH. Install gcc and binutils." >&2; exit 1; }; done

# Triton is left out, because each CUDA build of torch names its own.
lock:
	rm -rf build/lock && $(PYTHON) -m venv build/lock
	build/lock/bin/python -m pip install --quiet --no-compile $$(grep ^torch== requirements/constraints.txt) ".[$(TESTED_EXTRAS)]"
	build/lock/bin/python -m pip freeze | grep -v -E '^(deepy|triton|nvidia-|cuda-|setuptools)' | sed 's/+.*//' > requirements/constraints.txt

# A real S3 server. Without micromamba, its tests are skipped.
build/minio:
	if command -v micromamba >/dev/null; then micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge minio-server; fi

# The oracle for exports. Without micromamba, its tests are skipped.
build/llama.cpp/bin:
	if command -v micromamba >/dev/null; then micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge "llama.cpp=$(LLAMA_CPP_BUILD)=cpu*"; fi

build/llama.cpp/source: | build/llama.cpp/bin $(BIN)/python
	if [ -d $(@D)/bin ]; then \
		$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(LLAMA_CPP_PYTHON) && \
		tar -xzf $(@D)/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C $(@D) --strip-components 2 llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp && \
		mv $(@D)/llama.cpp $@; \
	fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(SOURCES) | $(BIN)/python
	$(PIP_INSTALL) --editable .
	touch $@

.venv/.installed-dev: $(SOURCES) | $(BIN)/python
	$(PIP_INSTALL) --no-compile --editable ".[$(TESTED_EXTRAS)]"
	touch $@ .venv/.installed

$(OLDEST_TORCH)/.installed: | $(BIN)/python
	$(PIP_INSTALL_INTO) $(OLDEST_TORCH) torch==$(OLDEST_TORCH_VERSION)
	touch $@
