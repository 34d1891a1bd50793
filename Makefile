# make build                      target/release/cordage
# make demo                       perftest's latency and bandwidth on cordage
# make test                       every lint and test
# make modes [MODES=gate]         the compatibility tests under a daemon, in each mode
# make quick                      formatting, clippy and the unit tests
# make soak [TIME=1h] [SEED=N]    verified workloads on three hosts, under faults; it needs root
# make fuzz [TIME=10min] [SEED=N] the fuzz tests, for longer and guided by coverage
# make memcheck                   the unsafe code under valgrind
# make deb                        the Debian package, in target/debian
# make check-arm                  cargo check for aarch64; `make test-arm` runs a few tests in emulation
# make bench SUITE=NAME [JSON=1]  a benchmark suite; also ROW=NAME, ROUNDS=N and CHARTS=DIR
#
# Each installs the Debian or Ubuntu packages that it lacks, as root or through sudo.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
SUITE ?= verbs
MODES ?= relay gate
# For the examples in the API's docs, which would otherwise join the user's own fabric.
DOCS_FABRIC := $(abspath $(TARGET))/docs-fabric

# The tests of programs and behaviours, without those whose subject no mode changes.
COMPATIBILITY_TESTS := verbs:: ibverbs_utils:: perftest:: cm:: virtual_hosts:: ecosystem:: $(addprefix --skip ,\
	::embedded:: in_a_container has_a_test soft_roce real_devices conda::)

# Rust tests that fault on purpose, need a link to be fast, are too long there, or run other programs.
NOT_UNDER_VALGRIND := a_fault_in_any changes_rings a_short_exchange past_the_limit fuzz_ graphs:: \
	agent:: examples:: remote:: graphviz

BUILD_PACKAGES := ca-certificates gcc libc6-dev clang libelf-dev zlib1g-dev pkg-config
DEMO_PACKAGES := perftest
BENCH_PACKAGES := librocksdb-dev redis-server librdmacm-dev tmux curl perftest ucx-utils openmpi-bin netpipe-openmpi hpcc iperf3 nftables iproute2
BENCH_PACKAGES += fio nbdkit g++ libtbb-dev
BENCH_PACKAGES += sockperf redis-tools nginx-light wrk vde-switch
SOCKET_PACKAGES := memcached postgresql curl openssh-server openssh-client libnss-wrapper nodejs \
	golang-go
# Its name has Python's version, so the shell finds it once Python has been installed.
PYTHON_TESTS := $$(/usr/bin/python3 -c 'import sys; print("libpython3.%d-testsuite" % sys.version_info[1])')
SOAK_PACKAGES := openmpi-bin libopenmpi-dev redis-server redis-tools nftables iproute2
MEMCHECK_PACKAGES := valgrind libibverbs-dev librdmacm-dev iproute2
GUEST_PACKAGES := qemu-system-x86 busybox-static cpio kmod xz-utils iproute2
DEB_PACKAGES := dpkg-dev binutils
ARM_PACKAGES := gcc-aarch64-linux-gnu libc6-dev-arm64-cross
LINT_PACKAGES := shellcheck python3-venv
# Under systemd, Debian's prometheus starts a service. The tests run their own, so it can be disabled.
TEST_PACKAGES := $(BENCH_PACKAGES) $(GUEST_PACKAGES) libibverbs-dev librdmacm-dev ibverbs-providers \
	ibverbs-utils rdmacm-utils rdma-core python3-pyverbs libfabric-bin qperf fio binutils tshark prometheus
TEST_PACKAGES += $(SOCKET_PACKAGES) $(SOAK_PACKAGES) $(MEMCHECK_PACKAGES)
TEST_PACKAGES += qemu-utils libnbd-bin nbd-client e2fsprogs graphviz
TEST_PACKAGES += etcd-server vde-switch vde-wirefilter
TEST_PACKAGES += $(DEB_PACKAGES) git man-db netbase procps python3 systemd

.PHONY: deb check-arm test-arm arm-tools
.PHONY: build demo test modes quick soak fuzz memcheck bench lint lint-rust loom
.NOTPARALLEL:

build:
	@scripts/install-packages $(BUILD_PACKAGES)
	@$(CARGO) build --locked --release -p cordage --features gate

demo: build
	@scripts/install-packages $(DEMO_PACKAGES)
	@scripts/demo $(TARGET)/release/cordage

deb: build
	@scripts/install-packages $(DEB_PACKAGES)
	@packaging/build-deb $(TARGET)/release/cordage $(TARGET)/debian

ARM := aarch64-unknown-linux-gnu
# The executable's build script links the shims, which shows as much without optimising them.
ARM_CARGO := CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
	CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu" \
	CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off \
	PKG_CONFIG_ALLOW_CROSS=1 $(CARGO)

arm-tools:
	@scripts/install-packages $(BUILD_PACKAGES) $(ARM_PACKAGES)
	@test -d "$$(rustc --print target-libdir --target $(ARM))" || rustup target add $(ARM)

check-arm: arm-tools
	$(ARM_CARGO) check --locked --workspace --features gate --all-targets --target $(ARM)

# QEMU emulates no robust futex, which every endpoint needs too.
test-arm: arm-tools
	@scripts/install-packages qemu-user
	$(ARM_CARGO) test --locked -p cordage-ring -p cordage-link -p cordage-fabric --lib --test ring \
		--target $(ARM) -- --skip shared_lock::

test:
	@scripts/install-packages $(BUILD_PACKAGES) $(LINT_PACKAGES) $(TEST_PACKAGES)
	@scripts/install-packages $(PYTHON_TESTS)
	@$(MAKE) --no-print-directory lint loom
	@rm -rf $(DOCS_FABRIC)
	CORDAGE_FABRIC=$(DOCS_FABRIC) $(CARGO) test --locked --workspace --features gate --no-fail-fast
	@$(MAKE) --no-print-directory modes

modes:
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES)
	for mode in $(MODES); do \
		CORDAGE_TEST_MODE=$$mode $(CARGO) test --locked --workspace --features gate --test e2e -- \
			$(COMPATIBILITY_TESTS) || exit; \
	done

quick: lint-rust
	$(CARGO) test --locked --workspace --features gate --lib --bins

lint: lint-rust
	@scripts/install-packages $(LINT_PACKAGES)
	scripts/lint

lint-rust:
	@scripts/install-packages $(BUILD_PACKAGES)
	@$(CARGO) fmt --version >/dev/null 2>&1 || rustup component add rustfmt
	@$(CARGO) clippy --version >/dev/null 2>&1 || rustup component add clippy
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --features gate --all-targets -- -D warnings
	$(CARGO) clippy --locked -p cordage-gate --all-targets -- -D warnings

# The flag changes every crate, so sharing a target directory would rebuild them all each time.
loom:
	RUSTFLAGS="--cfg loom" $(CARGO) test --locked -p cordage-ring -p cordage-stream --test loom \
		--target-dir $(TARGET)/loom

# Standard output carries the results alone. The harness only starts programs, so it needs no
# optimising.
bench: build
	@scripts/install-packages $(BENCH_PACKAGES)
	@CORDAGE_TEST_EXE=$(abspath $(TARGET))/release/cordage \
		$(CARGO) run --locked --quiet -p cordage-bench --example bench -- $(SUITE) \
		$(if $(filter-out 0,$(JSON)),--json) $(if $(ROW),--row $(ROW)) \
		$(if $(ROUNDS),--rounds $(ROUNDS)) $(if $(CHARTS),--charts $(CHARTS))

soak: build
	@scripts/install-packages $(SOAK_PACKAGES)
	@CORDAGE_TEST_EXE=$(abspath $(TARGET))/release/cordage \
		$(CARGO) run --locked --quiet -p cordage-soak --example soak -- \
		$(if $(TIME),--time '$(TIME)') $(if $(SEED),--seed $(SEED)) $(if $(VERBOSE),--verbose)

fuzz:
	@scripts/install-packages $(BUILD_PACKAGES)
	@scripts/fuzz '$(TIME)' $(SEED)

memcheck:
	@scripts/install-packages $(BUILD_PACKAGES) $(MEMCHECK_PACKAGES)
	CORDAGE_MEMCHECK=all $(CARGO) test --locked --workspace --features gate --test memcheck
	$(CARGO) test --locked $(addprefix -p cordage-,ring link stream fabric tasks) \
		--lib $(addprefix --test ,ring damage fabric tasks) \
		--config 'target."cfg(all())".runner = "valgrind --quiet --fair-sched=yes --leak-check=no --error-exitcode=1"' \
		-- $(addprefix --skip ,$(NOT_UNDER_VALGRIND))
