# The Python environments, the Rust tools, and the wheel installed in each environment.
BIN := $(CURDIR)/.venv/bin
PY := $(BIN)/python
NEWEST_PY := $(CURDIR)/.venv-newest/bin/python
UV := $(CURDIR)/build/uv/bin/uv
UV_VERSION := 0.13.15
NEXTEST_VERSION := 0.9.143
export PYTHON

.PHONY: environment rust nextest install install-newest develop lock

$(UV):
	"$$(tools/find-python 11)" -m venv build/uv
	build/uv/bin/pip install --quiet uv==$(UV_VERSION)

environment: .venv/synced rust

.venv/synced: requirements/dev.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$(tools/find-python 11)" .venv
	$(UV) pip sync --quiet --compile-bytecode --python $(PY) $<
	touch $@

.venv-newest/synced: requirements/newest.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$(tools/find-python 12)" .venv-newest
	$(UV) pip sync --quiet --compile-bytecode --python $(NEWEST_PY) $<
	touch $@

rust:
	@command -v cargo >/dev/null || { echo "Rust is needed. Install rustup, then run: rustup default stable"; exit 1; }
	@command -v cc >/dev/null || tools/need build-essential

nextest: rust
	@cargo nextest --version >/dev/null 2>&1 || cargo install --locked cargo-nextest@$(NEXTEST_VERSION)

install: wheel
	$(UV) pip install --quiet --compile-bytecode --python $(PY) --no-deps --reinstall dist/moeway-*.whl

install-newest: wheel .venv-newest/synced
	$(UV) pip install --quiet --compile-bytecode --python $(NEWEST_PY) --no-deps --reinstall dist/moeway-*.whl

develop: environment ## Install the checkout in .venv, so that Python edits take effect at once
	PATH=$(dir $(UV)):$$PATH VIRTUAL_ENV=$(CURDIR)/.venv CARGO_INCREMENTAL=1 \
		$(BIN)/maturin develop --quiet --release --uv

LOCK = $(UV) pip compile --quiet --universal --no-header --no-annotate $(ARGS)

lock: | $(UV) ## Resolve requirements/*.in again; ARGS=--upgrade takes new releases
	$(LOCK) --python-version 3.11 requirements/dev.in -o requirements/dev.txt
	$(LOCK) --python-version 3.11 requirements/rocm.in -o requirements/rocm.txt
	$(LOCK) --python-version 3.12 requirements/newest.in -o requirements/newest.txt
