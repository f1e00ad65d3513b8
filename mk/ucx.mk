# UCX, the transport between hosts.
UCX_NEWEST := $(CURDIR)/build/ucx-1.22/lib/libucp.so.0

.PHONY: try-hosts-tools test-hosts test-hosts-tools test-ucx-newest ucx-bindings

test-rust test-python test-newest test-long: test-hosts-tools

# Without them, the benchmark says why it leaves the hosts out.
bench: try-hosts-tools
try-hosts-tools:
	-tools/need libucx0 iproute2

test-hosts-tools:
	tools/need libucx0 iproute2

test-hosts: install test-hosts-tools ## Run the whole contract suite on two hosts of two ranks
	MOEWAY_TEST_FULL=1 $(PY) -m pytest --timeout 1800 -o faulthandler_timeout=0 \
		tests/hosts/test_verbs.py -k contract

$(UCX_NEWEST):
	@command -v micromamba >/dev/null || { echo "micromamba is needed, to install UCX 1.22 from conda-forge"; exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/build/ucx-1.22 --override-channels -c conda-forge ucx=1.22

test-ucx-newest: install nextest test-hosts-tools $(UCX_NEWEST) ## Run the tests across hosts on UCX 1.22
	MOEWAY_UCX_LIBRARY=$(UCX_NEWEST) cargo nextest run --locked --test unit ucx::
	MOEWAY_UCX_LIBRARY=$(UCX_NEWEST) $(PY) -m pytest --ignore tests/multi_gpu -k hosts $(ARGS)

ucx-bindings: rust ## Regenerate rust/peers/ucx/sys.rs; the installed UCX becomes the oldest that works
	tools/need libclang1 libclang-common-14-dev libucx-dev
	touch rust/build/bindings.rs
	MOEWAY_UCX_HEADER=/usr/include/ucp/api/ucp.h cargo check --locked --features bindings
