PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 2
CPP := $(shell find runtime train -name "*.h" -o -name "*.cpp") runtime/library/build.py
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)

.PHONY: stand-in install demo test-quick test test-sanitized lint bench bindings server links gpu-check gpu-wheels test-long install-check sdk wheel fuzz

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt setup.py $(CPP)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[train,tensorrt-rtx,triton,chem,dev]'
	touch $@

demo: install
	$(BIN)/graphkiln demo

# The library that Python loads, under its own name. It needs no `make install`.
SDK ?= build/sdk
sdk: runtime/_library.abi3.so
	mkdir -p $(SDK)/include $(SDK)/lib/pkgconfig $(SDK)/lib/cmake/graphkiln
	install -m 644 runtime/library/graphkiln.h $(SDK)/include
	install $< $(SDK)/lib/libgraphkiln.so.1
	ln -sf libgraphkiln.so.1 $(SDK)/lib/libgraphkiln.so
	for file in pkgconfig/graphkiln.pc cmake/graphkiln/graphkiln-config.cmake cmake/graphkiln/graphkiln-config-version.cmake; \
		do sed s/@VERSION@/$(VERSION)/ runtime/library/$${file##*/} > $(SDK)/lib/$$file; done

runtime/_library.abi3.so: $(CPP)
	$(PYTHON) runtime/library/build.py $@

# From the sdist. It fails unless every kernel has compiled. auditwheel finds the oldest Linux that it runs on.
wheel: build/wheel/done
	mkdir -p dist && cp -v build/wheel/repaired/*.whl dist

build/wheel/done: $(shell find runtime train export tools -name '*.py' -o -name '*.toml') $(CPP) pyproject.toml setup.py
	rm -rf $(@D) && mkdir -p $(@D)
	test -x build/wheel-tools/bin/auditwheel || \
		{ $(PYTHON) -m venv build/wheel-tools && build/wheel-tools/bin/pip install --quiet build auditwheel patchelf; }
	build/wheel-tools/bin/python -m build --outdir $(@D) . > $(@D)/log 2>&1 || ! cat $(@D)/log
	! grep "^adding .*[.]failed'" $(@D)/log
	PATH=$(CURDIR)/build/wheel-tools/bin:$$PATH auditwheel repair --wheel-dir $(@D)/repaired $(@D)/*.whl
	touch $@

test-quick: install
	$(BIN)/pytest -n $(WORKERS) -m 'not slow' $(ARGS)

test: install
	$(BIN)/pytest -n $(WORKERS) $(ARGS)

# The tests marked `kernels`, on a copy of the package whose extensions have AddressSanitizer and UBSan. Linux and GCC.
# Python itself has neither, so the runtime is preloaded, and with it the C++ library, whose `throw` it must find.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
test-sanitized: build/sanitized/built
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=5 UBSAN_OPTIONS=print_stacktrace=1 \
	PYTHONPATH=$(CURDIR)/build/sanitized/lib:$(CURDIR)/tests \
	$(BIN)/pytest -n $(WORKERS) --max-worker-restart=0 -p sanitized -m kernels --capture=sys $(ARGS)

# setup.py's own -O3 -g0 come after CXXFLAGS, so a wrapper overrules them: -O1 compiles five times faster, and -g1 puts
# line numbers in a report. An extension that does not compile is only a warning to setup.py, and here an error.
build/sanitized/built: $(shell find runtime train export tools -type f ! -name '*.pyc') .venv/installed
	rm -rf $(@D) && mkdir -p $(@D)
	printf '#!/bin/sh\nexec $(CXX) "$$@" -O1 -g1\n' > $(@D)/c++ && chmod +x $(@D)/c++
	CXX=$(@D)/c++ CFLAGS='$(SANITIZE)' CXXFLAGS='$(SANITIZE)' LDFLAGS='$(SANITIZE)' $(BIN)/python setup.py \
		egg_info --egg-base $(@D) build --build-base $(@D) --build-lib $(@D)/lib > $(@D)/log 2>&1 || ! cat $(@D)/log
	! grep -B 30 'building extension .* failed' $(@D)/log
	touch $@

# libFuzzer on the reader of packed files, under AddressSanitizer and UBSan. It needs clang, and goes on from its corpus.
SECONDS ?= 3600
fuzz: build/fuzz/fuzz install
	PYTHONPATH=tests $(BIN)/python -m sdk.small_files build/fuzz/corpus
	cd build/fuzz && ./fuzz corpus -max_total_time=$(SECONDS) -timeout=120 -rss_limit_mb=8000 $(ARGS)

FUZZING := clang++ -std=c++17 -O1 -g -march=native -w -fsanitize=fuzzer $(SANITIZE) -Iruntime
build/fuzz/fuzz: build/fuzz/kernels.o $(CPP) tests/sdk/golden_calls.h tests/sdk/fuzz.cpp
	$(FUZZING) -Wl,--wrap=posix_memalign tests/sdk/fuzz.cpp runtime/library/*.cpp $< -o $@

build/fuzz/kernels.o: $(CPP)
	mkdir -p $(@D) && $(FUZZING) -DNAME=portable -c runtime/backends/native/cpu/kernels/kernels.cpp -o $@

test-long: install
	GRAPHKILN_LONG=1 $(BIN)/pytest -n $(WORKERS) --dist=worksteal -v -raP $(ARGS) tests/gate/test_sound_exports.py \
		tests/gate/test_mutations.py tests/gate/test_faulty_exporters.py tests/gate/test_compare.py \
		tests/export/test_any_module.py tests/export/test_single_file.py \
		tests/export/test_own_tensors.py tests/export/test_random_modules.py tests/train/test_nodes_and_pairs.py tests/program \
		tests/runtime/test_serving.py tests/runtime/test_fuzzing.py tests/tools/test_interruptions.py \
		tests/test_published_figures.py tests/gpu/test_gpu_check.py tests/gpu/test_machine_code.py \
		tests/test_manual.py tests/runtime/test_installing.py

bench: install
	$(BIN)/python -m figures.speed $(ARGS)

lint: install links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=build/typecheck $(BIN)/lint-imports --no-cache

# The packages under their import names, for whatever cannot use the editable install.
links:
	mkdir -p build/typecheck/graphkiln
	for package in runtime train export tools; do ln -sfn ../../../$$package build/typecheck/graphkiln/$$package; done

# TensorRT's Python bindings without its libraries, against which a test checks every name that we call.
bindings: build/bindings/10.16 build/bindings/11

build/bindings/%: | install
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'tensorrt-cu13-bindings==$*.*'

# A libcuda.so.1 that needs no GPU: it runs the kernels' PTX in a simulator. To use it, set LD_LIBRARY_PATH=build/stand-in.
stand-in: build/stand-in/libcuda.so.1

build/stand-in/libcuda.so.1: $(wildcard tests/stand_in/libcuda/* tests/stand_in/ptx/*)
	mkdir -p $(@D)
	$(CXX) -std=c++20 -O3 -march=native -ffp-contract=off -fno-math-errno -Wall -shared -fPIC -pthread -fvisibility=hidden \
		-Wl,-soname,$(@F) -Itests/stand_in tests/stand_in/libcuda/driver.cpp -o $@.partial
	mv $@.partial $@

# A real Triton server, which needs NumPy 1, with the base install of the wheel: no PyTorch.
server: build/server/installed

build/server/installed: build/wheel/done
	test -x build/server/bin/python || $(PYTHON) -m venv build/server
	CC=false CXX=false build/server/bin/pip install --quiet build/wheel/repaired/*.whl 'numpy<2'
	build/server/bin/pip install --quiet --no-deps --force-reinstall build/wheel/repaired/*.whl nvidia-pytriton==0.7.0
	cd build/server/lib/python*/site-packages/pytriton/tritonserver && \
		cp python_backend_stubs/$$(ls $(CURDIR)/build/server/lib | sed s/python//)/* backends/python/
	touch $@

# The demo outside the checkout: from the last commit by its git URL, in which pip 23 wants a host. Then from that wheel,
# with the newest torch, which is what pip takes without constraints; and with the oldest that is allowed.
OLDEST_TORCH := $(shell sed -n 's/^train = ."torch>=\([0-9.]*\)".*/\1/p' pyproject.toml)
install-check: server
	set -e; folder=$$(mktemp -d); trap 'rm -rf $$folder' EXIT; cd $$folder; wheel=file://$$(ls $(CURDIR)/build/wheel/repaired/*.whl); \
	check() { \
		source=$$1; shift; $(PYTHON) -m venv --clear env; env/bin/pip install --quiet "graphkiln[train] @ $$source" "$$@"; \
		env/bin/pip list | grep '^torch '; env/bin/graphkiln demo; \
	}; \
	check git+file://localhost$(CURDIR) -c $(CURDIR)/constraints.txt; \
	check $$wheel; \
	check $$wheel 'torch==$(OLDEST_TORCH)'

# These need no `make install`. They use .venv if there is one, and otherwise the Python that they find.
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
gpu-check: links
	PYTHONPATH=build/typecheck$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) -m graphkiln.tools.gpu_check.prepare $(ARGS)

gpu-wheels: links
	PYTHONPATH=build/typecheck $(GPU_PYTHON) -m graphkiln.tools.gpu_check.wheels $(ARGS)
