# `make run` and `make test` install what they need. Pass flags as in `make run ARGS="--port 8080"`.
export PATH := $(PATH):$(HOME)/.cargo/bin
VENV := .venv
# For the Python package and its extras, which are pinned apart from the official SDK.
PACKAGE_VENV := target/python-venv
BENCH_VENV := target/bench-venv
JS := tests/sdk/js
IMAGES := target/test-images
PACKAGES := target/test-packages
HOSTS := target/test-hosts
SESSION_TESTS := $(addprefix tests/sdk/test_,isolated.py files.py)
# These are slow and do not depend on the isolator, so they run once. `make test SLOW_TESTS=` runs them on both.
SLOW_TESTS := _at_any_step a_thousand_checkpoints five_thousand_levels
SLOW_TESTS += image_store:: registries:: sandbox::container::
# The tests switch users and make mount namespaces, so they run as root.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo -E)
AS_ROOT := $(if $(SUDO),--config 'target."cfg(all())".runner="$(SUDO)"')
AUDIT_IF_CLANG := $(if $(shell command -v clang),--features audit)
CARGO_TEST := cargo test --locked --features audit --no-fail-fast $(AS_ROOT)
# Many tests wait for a timeout, and so leave their core free.
export RUST_TEST_THREADS ?= 4

.PHONY: run test test-hosts lint bench soak schemathesis fuzz dist wheel check-installed check-image build-tools test-tools

run: build-tools
	cargo build --release --locked --bins $(AUDIT_IF_CLANG)
	cargo run --release --locked $(AUDIT_IF_CLANG) -- $(ARGS)

test: test-tools $(VENV)/installed $(VENV)/bin/promtool $(JS)/node_modules $(IMAGES)/built $(PACKAGES)/Packages
test: $(VENV)/harbor/installed $(PACKAGE_VENV)/installed $(IMAGES)/jupyter-docker.tar $(HOSTS)/built
	$(CARGO_TEST) --workspace
	TEST_EXECD_ISOLATOR=native $(CARGO_TEST) --workspace --test api -- $(addprefix --skip ,$(SLOW_TESTS))
	$(SUDO) $(VENV)/bin/pytest -q -p no:cacheprovider tests/sdk tests/deploy
	$(SUDO) tests/hostile/schemathesis.sh --phases=fuzzing --max-examples=3 --seed=1
	TEST_EXECD_ISOLATOR=native $(SUDO) $(VENV)/bin/pytest -q -p no:cacheprovider $(SESSION_TESTS)
	$(SUDO) python/tests/run.sh $(PACKAGE_VENV)/bin/pytest -q -p no:cacheprovider python/tests
	$(SUDO) $(VENV)/bin/pytest -q -p no:cacheprovider tests/hosts -m short

test-hosts: test-tools $(VENV)/installed $(HOSTS)/engines/built
	cargo build --locked --features audit
	$(SUDO) $(VENV)/bin/pytest -p no:cacheprovider tests/hosts $(ARGS)

lint: test-tools $(VENV)/installed $(PACKAGE_VENV)/installed
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked --features audit,execd-fuzz/targets -- -D warnings
	cargo clippy --package execd-audit --locked -- -D warnings
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict scripts benches/bench
	$(PACKAGE_VENV)/bin/mypy --strict --cache-dir $(PACKAGE_VENV)/mypy python/execd python/*.py examples benches/*.py
	shellcheck .ci/run scripts/*.sh scripts/*/*.sh deploy/*.sh tests/*/*.sh python/tests/*.sh

bench: $(BENCH_VENV)/installed $(VENV)/installed $(PACKAGE_VENV)/installed $(IMAGES)/built
	@scripts/install-tools.sh bench
	cargo bench --locked --bench bench -- $(ARGS)

soak: test-tools
	SOAK_LIFETIMES=$${SOAK_LIFETIMES:-100000} cargo test --release --locked --test api $(AS_ROOT) -- soak --nocapture

schemathesis: test-tools $(VENV)/installed
	cargo build --locked --features audit
	$(SUDO) tests/hostile/schemathesis.sh --max-examples=200 $(ARGS)

# The sanitizers need nightly Rust, and the parsers have no unsafe code.
fuzz: build-tools
	@command -v cargo-fuzz >/dev/null || { echo 'THIS NEEDS `cargo install cargo-fuzz`' >&2; exit 1; }
	for target in $$(cargo fuzz list --fuzz-dir tests/fuzz); do \
		cargo fuzz run --fuzz-dir tests/fuzz --features libfuzzer --sanitizer none $$target -- -max_total_time=$${FUZZ_SECONDS:-60} -timeout=10 || exit; \
	done

# These four make release builds, which take too long for CI.
dist:
	@scripts/install-tools.sh dist
	scripts/dist/build.sh target/dist

wheel: dist
	rm -rf target/wheels
	WHEEL_BINARIES=target/dist/execd python3 -m pip wheel --quiet --no-deps --wheel-dir target/wheels .
	@ls target/wheels/*.whl

check-installed: wheel
	@scripts/install-tools.sh check
	$(SUDO) env "PATH=$$PATH" scripts/check/installed.sh target/dist/execd-*.tar.gz $(ARGS)
	$(SUDO) env "PATH=$$PATH" scripts/check/python.sh target/wheels/execd-*.whl

check-image:
	@scripts/install-tools.sh check
	$(SUDO) env "PATH=$$PATH" scripts/check/image.sh

build-tools:
	@scripts/install-tools.sh build

test-tools:
	@scripts/install-tools.sh test

$(VENV)/installed: tests/sdk/requirements.txt
$(BENCH_VENV)/installed: benches/bench/requirements.txt
$(VENV)/installed $(BENCH_VENV)/installed: | test-tools
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $^
	touch $@

$(VENV)/harbor/installed: tests/sdk/lifecycle/harbor-requirements.txt | $(VENV)/installed
	scripts/install-harbor.sh $(@D)
	touch $@

$(PACKAGE_VENV)/installed: python/tests/requirements.txt pyproject.toml | test-tools
	python3 -m venv $(PACKAGE_VENV)
	$(PACKAGE_VENV)/bin/pip install --quiet --no-deps --no-compile -r $<
	$(PACKAGE_VENV)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

$(VENV)/bin/promtool: | $(VENV)/installed
	scripts/unpack-prometheus.sh $(VENV)/bin

$(JS)/node_modules: $(JS)/package-lock.json | test-tools
	cd $(JS) && npm ci --silent --ignore-scripts --no-audit --no-fund
	touch $@

$(IMAGES)/built: scripts/test-images.sh | test-tools
	$(SUDO) $< $(IMAGES)

$(HOSTS)/built: tests/hosts/build.sh tests/hosts/packages.sh $(IMAGES)/built
	$(SUDO) $< $(HOSTS) $(IMAGES)/layout

$(HOSTS)/engines/built: tests/hosts/engines.sh $(HOSTS)/built | $(VENV)/installed
	$(SUDO) env "PATH=$$PATH" $< $(HOSTS) $(VENV)/bin/pip

$(PACKAGES)/Packages: scripts/test-packages.sh | test-tools
	$< $(PACKAGES)
$(IMAGES)/jupyter-docker.tar: scripts/jupyter-image.sh $(IMAGES)/built | $(VENV)/installed
	$(SUDO) $< $(IMAGES) $(VENV)/bin/pip
