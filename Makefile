PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
# The oldest Python that the SDK supports. .ci/run installs it in .tools.
OLDEST_PYTHON ?= $(or $(wildcard .tools/bin/python3.10),python3.10)
BIN := .venv/bin
INSTALLED := .venv/.installed
PROTOS := $(wildcard proto/bellwire/v1/*.proto)
GENERATED := client/python/bellwire/v1 client/typescript/src/generated client/csharp/Bellwire/Generated \
	docs/api.md docs/settings.md
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iproto

.PHONY: demo test test-long test-clients test-cluster test-gpu lint test-oldest generate check-generated \
	record-release benchmark benchmark-gpu

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder -m "not long"

test-long: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m long

# Needs Node 26, dotnet, grpcurl, CMake and gRPC for C++. .ci/run shows how to install them.
test-clients: $(INSTALLED)
	$(MAKE) -C client/typescript lint build
	$(MAKE) -C client/cpp build JOBS=2
	$(MAKE) -C client/csharp build
	$(BIN)/python -m pytest tests/clients

# Needs PostgreSQL as for the storage tests, and unshare and ip to give Ray a network with no route out.
test-cluster: $(INSTALLED)
	$(BIN)/python benchmarks/network.py $(BIN)/python -m pytest -rs tests/cluster

# The GPU targets run in parts, each of which is stopped after 450 s. PART=1 runs one, and with no PART all
# run in order. Given PYTHON or BIN, they use that Python as it is, and install nothing.
ifneq ($(origin BIN),file)
GPU_PYTHON := $(BIN)/python
else ifneq ($(origin PYTHON),file)
GPU_PYTHON := $(PYTHON)
else
GPU_PYTHON := $(BIN)/python
test-gpu benchmark-gpu: $(INSTALLED)
endif
SOURCES := $(CURDIR)/client/python:$(CURDIR)/server:$(CURDIR)/storage:$(CURDIR)/tests/support
GPU_RUN = PYTHONUNBUFFERED=1 PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}" \
	timeout --verbose --signal=INT --kill-after=15 450 $(GPU_PYTHON)
# $(call in_parts,TARGET,PARTS) makes TARGET-N for each part. It goes on after a failure, and then fails.
in_parts = @failed=; for part in $(or $(PART),$(2)); do \
	$(MAKE) --no-print-directory $(1)-$$part || failed="$$failed $$part"; done; \
	test -z "$$failed" || { echo "$(1): these parts failed:$$failed"; exit 1; }

# Part 1 checks CUDA graphs. The others run the ordinary suite, whose servers take the GPU.
GPU_TESTS_1 := tests/gpu
GPU_TESTS_2 := tests/rules tests/maths
GPU_TESTS_3 := tests/contract tests/experience tests/sdk
GPU_TESTS_4 := tests $(addprefix --ignore=,tests/gpu $(GPU_TESTS_2) $(GPU_TESTS_3))
WORKERS ?= 4

test-gpu:
	$(call in_parts,test-gpu,1 2 3 4)

# A signal cannot interrupt a hung CUDA call, so a test that runs over ends its worker, which xdist replaces.
# With --dist loadfile, xdist would run that test again on each new worker.
test-gpu-%:
	$(GPU_RUN) -m pytest -p gpu_plugin -v -rfEs -m "not long" -n $(WORKERS) --dist load \
		--timeout=150 --timeout-method=thread -o faulthandler_timeout=140 \
		$(or $(GPU_TESTS_$*),$(error there is no part $*))

benchmark-gpu:
	$(call in_parts,benchmark-gpu,1 2 3)

benchmark-gpu-%:
	$(GPU_RUN) benchmarks/gpu.py --part $* $(if $(QUICK),--quick)

# The SDK alone, on the oldest Python and libraries that it declares, against this server.
test-oldest: $(INSTALLED)
	$(OLDEST_PYTHON) -m venv --clear .venv-oldest
	$(BIN)/python tests/support/lower_bounds.py client/python/pyproject.toml > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install -q -c .venv-oldest/pins.txt ./client/python
	BELLWIRE_TEST_OLDEST=.venv-oldest/bin/python $(BIN)/python -m pytest tests/sdk/test_sdk_alone.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	set -e; for released in tests/released/*/contract.binpb; do $(BIN)/buf breaking --against $$released; done
	$(BIN)/hadolint Dockerfile

# Every language. C++ is generated as it is built, as its code must match the installed protobuf.
generate: $(INSTALLED) .venv-protoc/.installed
	rm -f client/python/bellwire/v1/*_pb2*
	$(PROTOC) --python_out=client/python --pyi_out=client/python $(PROTOS)
	$(PROTOC) --grpc_python_out=client/python $(filter %_service.proto,$(PROTOS))
	$(MAKE) -C client/typescript generate
	$(MAKE) -C client/csharp generate
	$(BIN)/buf build -o - | $(BIN)/python proto/reference.py docs

check-generated: generate
	git diff --exit-code -- $(GENERATED)
	test -z "$$(git ls-files --others --exclude-standard $(GENERATED))"

# CHECKOUT is a checkout of the release, in which `make lint` or `make test` has made a .venv.
record-release: $(INSTALLED)
	PYTHONPATH=tests:tests/support:benchmarks $(BIN)/python -m released.record $(CHECKOUT)

benchmark: $(INSTALLED) .venv-rllib/.installed
	$(BIN)/pip install -q -c constraints.txt -e ".[benchmarks]"
	$(BIN)/python benchmarks/speed.py --chart docs/speed.png

# RLlib pins another Gymnasium, so it lives apart.
.venv-rllib/.installed:
	$(PYTHON) -m venv .venv-rllib
	.venv-rllib/bin/pip install -q "ray[rllib]==2.61.0" msgpack-numpy $$(grep '^torch==' constraints.txt)
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

# This old compiler's output runs on protobuf 3.20 to 7. It needs an old protobuf and an old Python, so it lives apart.
.venv-protoc/.installed:
	$(OLDEST_PYTHON) -m venv --clear .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.62.3 "setuptools<81"
	touch $@
