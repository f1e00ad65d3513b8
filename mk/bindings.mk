# The XLA FFI headers, and the Rust bindings made from them.
.PHONY: vendor bindings check-bindings

vendor: environment ## Take the XLA FFI headers from the pinned jaxlib, and check them
	$(PY) tools/vendor.py

bindings: vendor ## Regenerate rust/ffi/sys.rs from the headers
	tools/need libclang1 libclang-common-14-dev
	touch rust/build/bindings.rs
	cargo check --locked --features bindings

check-bindings: bindings ## Fail if the regenerated bindings differ
	git diff --exit-code rust/ffi/sys.rs
