# `make demo` and `make test` each do their own set-up, in .venv and .tools.
PYTHON ?= python3
BIN := .venv/bin
# Most of what is installed is never imported, so it is compiled on first use.
PIP := $(BIN)/python -m pip install --disable-pip-version-check --no-compile --constraint constraints.txt
SHOW := $(PYTHON) scripts/with-progress
PYTEST := scripts/offline pytest -q --numprocesses 2 --no-loadscope-reorder --durations 20
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DOWNLOAD := $(BIN)/python -c "import huggingface_hub as hub, sys; \
	print(hub.snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.txt', 'model*.safetensors']))"
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo install test test-all test-gpu quick lint bench tools engines frameworks

demo: install
	@$(SHOW) "Downloading $(DEMO_MODEL)" $(DOWNLOAD) $(DEMO_MODEL)
	@model=$$(scripts/offline $(DOWNLOAD) $(DEMO_MODEL)) && \
		$(SHOW) --every-line "Converting it to Megatron on Ray, and forward-checking the result" \
		scripts/offline reshard convert "$$model" out/demo --overwrite \
		--to megatron --tp 3 --pp 2 --executor ray --verify forward --report out/demo.html
	@echo "The report is out/demo.html. docs/walkthrough.md goes on to train this model."

install: .venv/.verify

test: tools
	$(PYTEST) --sample $(ARGS)

test-all: tools
	$(PYTEST) $(ARGS)

# This one sets nothing up, so that it runs on a machine with no network.
test-gpu:
	scripts/test-gpu $(ARGS)

quick: .venv/.installed
	$(PYTEST) --sample -m "not slow" $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/check-style reshard actors
	$(BIN)/mypy
	$(BIN)/lint-imports layers.toml

bench: .venv/.installed
	scripts/install-servers minio
	scripts/install-engines
	benchmarks/install
	$(DOWNLOAD) ibm-granite/granite-3.1-1b-a400m-instruct
	scripts/offline python -m benchmarks $(ARGS)

tools:
	$(MAKE) --no-print-directory --jobs 2 engines frameworks

engines:
	scripts/install-engines

frameworks: .venv/.installed
	scripts/install-servers
	test -x .tools/minio/bin/minio || command -v minio >/dev/null || $(PIP) --quiet 'moto[server]'
	scripts/install-oracles
	scripts/install-nanotron

# Install reshard with one of its extras. torch goes first and alone, so that no other package picks its build.
define install_extra
	@$(SHOW) "Making .venv" $(PYTHON) -m venv .venv
	@$(SHOW) "Installing PyTorch" $(PIP) torch
	@$(SHOW) "Installing reshard[$(1)]" $(PIP) --editable '.[$(1)]'
endef
INSTALLED_FROM := pyproject.toml constraints.txt $(wildcard reshard/kernels/*.[ch])

# What a user needs: reshard and the forward check.
.venv/.verify: $(INSTALLED_FROM)
	$(call install_extra,verify)
	@touch $@

# That, and the tools of the tests and the lint.
.venv/.installed: $(INSTALLED_FROM)
	$(call install_extra,dev)
	@touch $@ .venv/.verify
