# Every target does its own set-up. Rules for one topic live in mk/.
SHELL := /bin/bash
.SHELLFLAGS := -eu -o pipefail -c
.DELETE_ON_ERROR:
.DEFAULT_GOAL := help

include mk/environment.mk
include $(filter-out mk/environment.mk,$(wildcard mk/*.mk))

.PHONY: help demo test test-rust test-python test-newest test-long golden lint format clean

help: ## List the targets
	@grep -h '^[a-z-]*:.*##' $(MAKEFILE_LIST) | sed 's/:.*## /\t/' | sort | expand -t 22

demo: install ## Run one MoE layer on 8 CPU devices and check it against a dense computation
	$(PY) -m moeway demo

test: test-rust test-python ## Run the tests

test-rust: install nextest ## Run the Rust tests
	MOEWAY_TEST_PYTHON=$(PY) INSTA_UPDATE=no cargo nextest run --locked

# The programs are tiny, so LLVM takes longer than they do. The other targets leave it at its default.
test-python: export XLA_FLAGS := --xla_backend_optimization_level=0 $(XLA_FLAGS)
test-python: install ## Run the Python tests; pass options in ARGS
	tools/pytest-in-lanes $(PY) $(ARGS)

test-newest: install-newest ## Run the Python tests on the newest JAX, with the same wheel
	tools/pytest-in-lanes $(NEWEST_PY) $(ARGS)

test-long: install install-newest ## Run the Python tests that are too long for make test, on both JAX versions
	tools/pytest-in-lanes --long $(PY) $(ARGS)
	tools/pytest-in-lanes --long $(NEWEST_PY) $(ARGS)

golden: install nextest ## Rewrite the StableHLO snapshots, for review with git diff
	MOEWAY_TEST_PYTHON=$(PY) INSTA_UPDATE=always cargo nextest run --locked --test golden

C_SOURCES = $(shell git ls-files '*.c' '*.cc' '*.cpp' '*.h' '*.hpp' '*.hip')

lint: environment ## Run the linters and the type checker
	cargo fmt --check
	PYO3_PYTHON=$(PY) cargo clippy --locked --all-targets --features python -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(if $(C_SOURCES),$(BIN)/clang-format --dry-run --Werror $(C_SOURCES))
	$(BIN)/mypy

format: environment ## Format all code
	cargo fmt
	$(BIN)/ruff check --select I --fix --quiet
	$(BIN)/ruff format --quiet
	$(if $(C_SOURCES),$(BIN)/clang-format -i $(C_SOURCES))

clean: ## Remove everything that was built or downloaded
	rm -rf build dist target vendor/xla_ffi .venv .venv-newest python/moeway/*.so
