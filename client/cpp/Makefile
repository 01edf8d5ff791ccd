JOBS ?= 1
AGENTS ?= 1
STEPS ?= 2000

.PHONY: build time

build: build/Makefile
	cmake --build build --parallel $(JOBS)

# What the build says goes to stderr, so that stdout holds only the median.
time:
	$(MAKE) --no-print-directory build >&2
	build/bellwire_time "$(ADDRESS)" "$(RUN)" $(AGENTS) $(STEPS)

build/Makefile:
	cmake -S . -B build -G "Unix Makefiles" -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG"
