PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PROTOS := $(wildcard proto/bellwire/v1/*.proto)
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iproto

.PHONY: demo test lint generate check-generated benchmark

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/buf lint
	$(BIN)/hadolint Dockerfile

generate: .venv-protoc/.installed
	rm -f client/python/bellwire/v1/*_pb2*
	$(PROTOC) --python_out=client/python --pyi_out=client/python $(PROTOS)
	$(PROTOC) --grpc_python_out=client/python $(filter %_service.proto,$(PROTOS))

check-generated: generate
	git diff --exit-code -- client/python/bellwire/v1
	test -z "$$(git ls-files --others --exclude-standard client/python/bellwire/v1)"

benchmark: $(INSTALLED)
	$(BIN)/pip install -q -c constraints.txt -e ".[benchmarks]"
	$(BIN)/python benchmarks/speed.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

# This old compiler's output runs on protobuf 3.20 to 7. It pins an old protobuf, so it lives apart.
.venv-protoc/.installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.62.3 "setuptools<81"
	touch $@
