BUF ?= ../../.venv/bin/buf
AGENTS ?= 1
STEPS ?= 2000
INSTALLED := node_modules/.package-lock.json
BUILT := dist/.built

.PHONY: build generate lint time

build: $(BUILT)

# The contract imports descriptor.proto only to declare an option, and no generated file uses it.
generate: $(INSTALLED)
	$(BUF) generate
	rm src/generated/google/protobuf/descriptor.ts

lint: $(INSTALLED)
	node_modules/.bin/prettier --check src/*.ts programs

# What the build says goes to stderr, so that stdout holds only the median.
time:
	$(MAKE) --no-print-directory build >&2
	node dist/programs/time.js "$(ADDRESS)" "$(RUN)" $(AGENTS) $(STEPS)

$(BUILT): $(INSTALLED) tsconfig.json $(shell find src programs -name '*.ts')
	rm -rf dist
	node_modules/.bin/tsc
	touch $@

$(INSTALLED): package.json package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund
