export DOTNET_CLI_TELEMETRY_OPTOUT := 1
export DOTNET_CLI_WORKLOAD_UPDATE_NOTIFY_DISABLE := 1
export DOTNET_NOLOGO := 1
PYTHON := ../../.venv-protoc/bin/python
LIBRARY := Directory.Build.props $(wildcard Bellwire/*.cs* Bellwire/*/*.cs)
ADDRESS ?= 127.0.0.1:50058
AGENTS ?= 1
STEPS ?= 2000

.PHONY: build generate time
# The programs share the library's build folder.
.NOTPARALLEL:
.SECONDEXPANSION:

build: build/Example.dll build/Timing.dll build/Checks.dll

generate:
	mkdir -p build
	$(PYTHON) -m grpc_tools.protoc -I../../proto --include_imports --include_source_info \
		--descriptor_set_out=build/contract.binpb $(wildcard ../../proto/bellwire/v1/*.proto)
	rm -f Bellwire/Generated/*.cs
	$(PYTHON) generate.py build/contract.binpb Bellwire/Generated

time: build/Timing.dll
	dotnet $< "$(ADDRESS)" "$(RUN)" $(AGENTS) $(STEPS)

# The log goes to stderr, so that `time` prints only its figure.
build/%.dll: $(LIBRARY) $$(wildcard $$*/*.cs*)
	dotnet build $* --configuration Release --verbosity quiet --disable-build-servers >&2
	touch $@
