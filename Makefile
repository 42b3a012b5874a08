# A thin front for CMake. `all`, `install` and `package` install no packages; the other targets
# first install those that they lack.
BUILD ?= build
WERROR ?= OFF
DEPS ?= build package
FUZZ_SECONDS ?= 5
# Long tests that run another's code with other settings. The sanitizers leave them out.
REPEATS ?= ^(behaviour.(ib|confined|ring|way.call|way.withdraw)|adapters.*mpi|simulation.crowd)$$
SOAK ?= kills steps shortages cycles traffic
CORES := $(shell nproc)
# Tests mostly wait, and one that keeps two processes busy counts as two.
JOBS ?= $(shell echo $$((2 * $(CORES))))
export PREFIX DESTDIR
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(CORES)

PACKAGES = scripts/install-packages build
# The generator counts only for a new build folder.
CMAKE = CMAKE_GENERATOR=$$(command -v ninja >/dev/null && echo Ninja || echo Unix Makefiles) \
	cmake -S . --log-level=NOTICE -DANYV_WERROR=$(WERROR) $(CMAKE_FLAGS)
CTEST = ctest --output-on-failure --no-tests=error --timeout 300 $(CTEST_FLAGS)

.PHONY: deps install uninstall package test-fresh
.PHONY: all demo bench check test test-build test-sanitize test-interop fuzz fuzz-build lint clean
.PHONY: test-threads test-aarch64 test-applications coverage soak
.NOTPARALLEL:

define product
$(CMAKE) -B $(BUILD) -DANYV_TESTS=OFF
cmake --build $(BUILD)
endef

all:
	@scripts/need $(firstword $(CC)) cmake
	$(product)

deps:
	@scripts/install-packages $(DEPS)

install: all
	@packaging/install "$(BUILD)"

uninstall:
	@packaging/install "$(BUILD)" --undo

package: all
	@scripts/need dpkg-shlibdeps
	@packaging/make-deb "$(BUILD)"

demo:
	@$(PACKAGES) demo
	$(product)
	@bench/demo $(BUILD)

bench:
	@$(PACKAGES) bench
	$(product)
	@bench/run $(BUILD) $(if $(ROUNDS),--rounds $(ROUNDS)) $(ROWS)

test-build:
	@$(PACKAGES) test
	$(CMAKE) -B $(BUILD) -DANYV_TESTS=ON
	cmake --build $(BUILD)

check: test-build
	cd $(BUILD) && $(CTEST) -j $(JOBS) -L quick

test: test-build
	cd $(BUILD) && $(CTEST) -j $(JOBS) -LE interop

test-interop: test-build
	@$(PACKAGES) interop
	cd $(BUILD) && $(CTEST) -j $(CORES) -L interop

test-applications: test-build
	@$(PACKAGES) applications
	cd $(BUILD) && $(CTEST) -C applications -R '^applications\.'

test-fresh:
	@$(PACKAGES) fresh
	tests/clients/install/fresh-debian $(BUILD)-fresh

test-sanitize:
	@$(PACKAGES) test
	$(CMAKE) -B $(BUILD)-sanitize -DANYV_SANITIZE=ON
	cmake --build $(BUILD)-sanitize
	cd $(BUILD)-sanitize && $(CTEST) -j $(JOBS) -LE interop -E '$(REPEATS)'

test-threads:
	@$(PACKAGES) test
	tests/campaigns/threads/run $(BUILD)-threads

test-aarch64:
	@$(PACKAGES) test aarch64
	tests/campaigns/aarch64/run $(BUILD)-aarch64

coverage:
	@$(PACKAGES) test
	scripts/coverage $(BUILD)-coverage $(CTEST_FLAGS)

SOAK_kills = --count 1000 --grace 1000
SOAK_cycles = --count 100000
SOAK_traffic = --seconds 1800

soak: test-build
	$(foreach campaign,$(SOAK),tests/campaigns/soak/run $(BUILD) $(campaign) $(SOAK_$(campaign)) $(SOAK_FLAGS) &&) true

fuzz-build:
	@$(PACKAGES) test fuzz
	CC=clang $(CMAKE) -B $(BUILD)-fuzz -DANYV_FUZZ=ON -DANYV_FUZZ_SECONDS=$(FUZZ_SECONDS)
	cmake --build $(BUILD)-fuzz --target fuzzers

fuzz: fuzz-build
	cd $(BUILD)-fuzz && $(CTEST) -j $(CORES) -L fuzz

lint:
	@$(PACKAGES) test lint
	$(CMAKE) -B $(BUILD) -DANYV_TESTS=ON
	scripts/lint $(BUILD)

clean:
	rm -rf $(BUILD) $(BUILD)-sanitize $(BUILD)-fuzz $(BUILD)-threads $(BUILD)-aarch64 $(BUILD)-coverage
