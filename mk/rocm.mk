# The ROCm back end: its compiler, and the emulator that runs its kernels in tests.
.PHONY: rocm-compiler refuse-cpu-only emulator test-compiled test-asan test-tsan test-planted install-gpu test-gpu test-gpu-contract

# The Python that tests/multi_gpu runs in. One that is named must have JAX and its ROCm plugin.
ROCM_PY := $(CURDIR)/.venv-rocm/bin/python
HAS_GPUS := $(filter real,$(or $(MOEWAY_TEST_GPUS),$(if $(wildcard /dev/kfd),real)))
GPU_PYTHON ?= $(if $(HAS_GPUS),$(ROCM_PY),$(PY))

# The crate is built in another Python, so it is told where this one's ROCm is.
ROCM_CLANG := $(shell "$$(command -v $(GPU_PYTHON) || echo python3)" python/moeway/_backends/gpu/install.py 2>/dev/null)
GPU_CLANG := $(or $(ROCM_CLANG),clang-22)
ifneq ($(ROCM_CLANG),)
wheel develop: export ROCM_PATH := $(patsubst %/lib,%,$(patsubst %/llvm,%,$(patsubst %/bin/,%,$(dir $(ROCM_CLANG)))))
endif

rocm-compiler:
	@$(if $(ROCM_CLANG),true,tools/need clang-22 clang-tools-22 lld-22 llvm-22)

# A wheel that is built here never leaves the kernels out.
wheel develop: export MOEWAY_ROCM_ARCHS := $(or $(MOEWAY_ROCM_ARCHS),default)
wheel develop: rocm-compiler
wheel: refuse-cpu-only

refuse-cpu-only:
	@[ "$$MOEWAY_ROCM_ARCHS" != none ] || { echo "A wheel needs the GPU kernels; for a CPU-only build, run: MOEWAY_ROCM_ARCHS=none pip install ."; exit 1; }

test-rust test-python test-newest test-long: emulator

# Their environments have no ROCm plugin.
test-python test-newest test-long: export MOEWAY_TEST_GPUS := emulated

.venv-rocm/synced: requirements/rocm.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$(tools/find-python 11)" .venv-rocm
	$(UV) pip install --quiet --compile-bytecode --python $(ROCM_PY) -r $<
	touch $@

# uv would take a bare name such as python3 for a version, and choose another environment.
INSTALL_FOR_GPUS = $(UV) pip install --quiet --python "$$($(GPU_PYTHON) -c 'import sys; print(sys.executable)')"

install-gpu: wheel $(if $(filter $(ROCM_PY),$(GPU_PYTHON)),.venv-rocm/synced)
	$(INSTALL_FOR_GPUS) -r requirements/pytest.in
	$(INSTALL_FOR_GPUS) --no-deps --reinstall dist/moeway-*.whl

test-gpu: install-gpu emulator ## Run tests/multi_gpu in GPU_PYTHON: on AMD GPUs where there is a /dev/kfd, or else on the emulator
	$(GPU_PYTHON) -m pytest tests/multi_gpu $(ARGS)

test-gpu-contract: export MOEWAY_TEST_FULL := 1
test-gpu-contract: test-gpu ## The same in full, with the whole contract suite in one process and in several

NATIVE ?= native
EMULATORS ?= $(CURDIR)/build/emulator
EMULATOR_UNITS := $(notdir $(basename $(wildcard native/emulator/*.cpp))) module.hip guests.hip
KERNELS := $(wildcard $(NATIVE)/kernels/*.* $(NATIVE)/kernels/*/*.* $(NATIVE)/kernels/*/*/*)
HEADERS := $(wildcard $(NATIVE)/include/moeway/*.h $(NATIVE)/include/moeway/arch/*.h)
EMULATOR_HEADERS := $(wildcard $(NATIVE)/emulator/*.h) $(HEADERS) $(NATIVE)/kernels/common/abi.h mk/rocm.mk
# No -mtls-dialect=gnu2: in glibc 2.36, a thread's first use of a descriptor overwrites vector registers.
EMULATOR_FLAGS := -std=c++20 -O2 -march=x86-64-v3 -ffp-contract=off -fno-strict-aliasing -fPIC \
	-fvisibility=hidden -pthread -Wall -Wextra -Wno-psabi -DMOEWAY_EMULATOR \
	-I$(NATIVE)/include -I$(NATIVE)/emulator
GUESTS := $(wildcard tests/emulator/*.hip examples/device/*.hip)

emulator: $(EMULATORS)/plain/libmoeway_emulator.so build/emulator/guests.hipfb ## Build the stand-in for the HIP library, which runs the kernels on the CPU

build/emulator/guests.hipfb: $(GUESTS) $(HEADERS) | rocm-compiler
	@mkdir -p $(@D)
	$(GPU_CLANG) -xhip --offload-device-only --offload-arch=gfx942 -nogpulib -nogpuinc \
		-std=c++17 -O1 -Wall -Wextra -Werror -Inative/include '-D__global__=__attribute__((global))' \
		tests/emulator/guests.hip -o $@

# $(call emulator-rules,folder,compiler and flags)
define emulator-rules
$(EMULATORS)/$1/%.o: native/emulator/%.cpp $(EMULATOR_HEADERS)
	@mkdir -p $$(@D)
	$2 $(EMULATOR_FLAGS) $$(UNINSTRUMENTED) -c $$< -o $$@

$(EMULATORS)/$1/module.hip.o: $(KERNELS) $(EMULATOR_HEADERS)
	@mkdir -p $$(@D)
	$2 $(EMULATOR_FLAGS) -c -x c++ $(NATIVE)/kernels/module.hip -o $$@

$(EMULATORS)/$1/guests.hip.o: $(GUESTS) $(EMULATOR_HEADERS)
	@mkdir -p $$(@D)
	$2 $(EMULATOR_FLAGS) -c -x c++ tests/emulator/guests.hip -o $$@

$(EMULATORS)/$1/libmoeway_emulator.so: $(EMULATOR_UNITS:%=$(EMULATORS)/$1/%.o)
	$2 -shared -pthread $$^ -o $$@
endef

$(eval $(call emulator-rules,plain,$(CXX)))
$(eval $(call emulator-rules,address,$(CXX) -g1 -fno-omit-frame-pointer -fsanitize=address))
$(eval $(call emulator-rules,thread,$(CXX) -g1 -fsanitize=thread))
$(EMULATORS)/thread/block.o: UNINSTRUMENTED := -fno-sanitize=thread -DMOEWAY_TSAN

# The same emulator with the kernels as the GPU compiler optimised them, for one architecture each.
# The host's compiler only selects instructions, so the emulator's own strictness does not apply.
GPU_ARCHS ?= gfx942
COMPILED := $(GPU_ARCHS:%=$(EMULATORS)/%/libmoeway_emulator.so)

$(COMPILED): $(EMULATORS)/%/libmoeway_emulator.so: $(KERNELS) $(wildcard native/emulator/compiled/*.*) \
		$(filter-out %/module.hip.o,$(EMULATOR_UNITS:%=$(EMULATORS)/plain/%.o)) | rocm-compiler
	@mkdir -p $(@D)
	$(GPU_CLANG) --config=$(NATIVE)/kernels/flags.cfg -I$(NATIVE)/include --offload-arch=$* \
		-S -emit-llvm --no-gpu-bundle-output $(NATIVE)/kernels/module.hip -o $(@D)/gpu.ll
	"$$(tools/find-python 11)" native/emulator/compiled/retarget.py $(@D)/gpu.ll $(@D)/host.ll $(@D)/kernels.inc
	$(GPU_CLANG) -O0 -march=x86-64-v3 -fPIC -Wno-override-module -c $(@D)/host.ll -o $(@D)/host.o
	$(CXX) $(EMULATOR_FLAGS) -I$(@D) -shared -Wl,-z,defs native/emulator/compiled/intrinsics.cpp -DGPU_$* \
		$(@D)/host.o $(filter %.o,$^) -o $@

test: test-compiled
test-compiled: $(COMPILED) build/emulator/guests.hipfb nextest ## Run the kernels' tests on what the GPU compiler made of them, for GPU_ARCHS
	$(foreach library,$(COMPILED),MOEWAY_HIP_LIBRARY=$(library) cargo nextest run --locked --test emulator -E 'not test(/^strictness::|^self_check::moeway_/)';)

test-asan: $(EMULATORS)/address/libmoeway_emulator.so build/emulator/guests.hipfb nextest ## Run the kernels' tests under AddressSanitizer
	tests/emulator/sanitize address $<

# These tests make races on purpose: their ranks disagree about where rows go, or their calls run at
# once, or a kernel leaves work undone. The results are thrown away, and AddressSanitizer checks the bounds.
RACY_TESTS := ranks_that_disagree|ranks_in_different_verbs|calls_that_run_at_once|^self_check::moeway_

test-tsan: $(EMULATORS)/thread/libmoeway_emulator.so build/emulator/guests.hipfb nextest ## Run the kernels' tests under ThreadSanitizer
	tests/emulator/sanitize thread $< -E 'not test(/$(RACY_TESTS)/)'

test-planted: build/emulator/guests.hipfb nextest ## Plant faults in the kernels, and see the sanitizers object
	tests/emulator/plant
