PYTHON ?= python3
VENV ?= .venv
NDIF_ENV ?= .ndif
BIN := $(VENV)/bin
SERVER := $(BIN)/python tests/ndif/ndif-cpu --env $(NDIF_ENV) --sandbox
NDIF_TESTS := $(BIN)/python -m pytest -o addopts= tests/ndif

BIOME := npx --yes @biomejs/biome@2.6.11
TSC := npx --yes --package typescript@7.1.2 tsc

.PHONY: serve demo test test-combinations lint lint-page test-ndif test-ndif-edits test-ndif-families bench bench-circuits bench-diff bench-gpu bench-processes bench-half bench-ndif bench-first bench-precision reference outputs parity zoo server peer

serve: $(VENV)/installed
	$(BIN)/lexframe serve

demo: $(VENV)/installed
	$(BIN)/lexframe read "The Eiffel Tower is located in the city of"

test: $(VENV)/installed
	$(BIN)/python -m pytest -q --numprocesses 2

# Many more draws than `make test` takes, and new ones each time.
test-combinations: $(VENV)/installed
	HYPOTHESIS_PROFILE=long $(BIN)/python -m pytest -q --numprocesses 2 tests/test_combinations.py \
	    tests/test_labels.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Only this needs Node. The page itself is served as it is written.
lint-page:
	$(BIOME) ci --error-on-warnings
	$(TSC)

# The real NDIF server, with an ordinary key. The last one has bfloat16 and a short time limit.
test-ndif: server
	$(SERVER) -- $(NDIF_TESTS)/test_sandbox.py tests/ndif/test_page.py
	$(SERVER) -- $(NDIF_TESTS)/test_general.py
	$(SERVER) -- $(NDIF_TESTS)/test_beside_another.py
	$(SERVER) -- $(NDIF_TESTS)/test_every_call.py -k "auto-an or general-earlier or kernel"
	$(SERVER) --dtype bfloat16 --timeout 25 -- $(NDIF_TESTS)/test_limits.py

# Every call under every form of edit. It is long, so test-ndif runs a part.
test-ndif-edits: server
	$(SERVER) -- $(NDIF_TESTS)/test_every_call.py

# A server for each few families, since it keeps every model that it has started.
test-ndif-families: server
	for some in "olmo or smollm3 or llama" "mistral or mixtral or qwen" "gemma or gpt"; do \
	    $(SERVER) -- $(NDIF_TESTS)/test_families.py -k "$$some" || exit 1; done

reference: $(VENV)/installed
	$(BIN)/python docs/write_reference.py

outputs: $(VENV)/installed
	$(BIN)/python docs/write_outputs.py

zoo: $(VENV)/installed
	$(BIN)/python tests/zoo.py

bench: peer
	$(BIN)/python benchmarks/speed.py

bench-circuits: $(VENV)/installed
	$(BIN)/python benchmarks/finding.py

bench-diff: $(VENV)/installed
	$(BIN)/python benchmarks/fine_tunes.py

# OLMo 3 7B with random weights. Without a GPU, it counts what one would be asked for.
# It goes on where the authors' package cannot be installed.
bench-gpu: $(VENV)/installed
	-$(MAKE) peer
	$(BIN)/python benchmarks/gpu.py

bench-half: $(VENV)/installed
	$(BIN)/python benchmarks/half_products.py smollm2
	$(BIN)/python benchmarks/half_products.py HuggingFaceTB/SmolLM3-3B --sequences 64

bench-processes: $(VENV)/installed
	$(BIN)/python benchmarks/processes.py

parity: peer
	$(BIN)/python benchmarks/parity.py

bench-ndif: server
	$(SERVER) -- $(BIN)/python benchmarks/remote.py
	$(SERVER) --dtype bfloat16 -- $(BIN)/python benchmarks/remote.py

bench-precision: server
	$(BIN)/python benchmarks/precision.py gpt2 --circuit
	$(BIN)/python benchmarks/precision.py smollm2
	$(BIN)/python benchmarks/precision.py HuggingFaceTB/SmolLM3-3B
	$(SERVER) --dtype bfloat16 -- $(BIN)/python benchmarks/precision.py smollm2 --remote

bench-first: server
	$(BIN)/python benchmarks/traffic.py
	OMP_NUM_THREADS=2 $(SERVER) -- $(BIN)/python benchmarks/first_reading.py thin
	OMP_NUM_THREADS=2 $(SERVER) --dtype bfloat16 --timeout 3600 -- \
	    $(BIN)/python benchmarks/first_reading.py true

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

peer: $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --ignore-requires-python lexframe==1.2.0

# The server sees no network, so its model is fetched first.
server: $(VENV)/installed $(NDIF_ENV)/installed
	@command -v ip >/dev/null || { echo "The test server needs 'ip'. Install iproute2."; exit 1; }
	@unshare --net --mount --map-root-user true || { echo "The test server needs Linux network \
	namespaces. Install util-linux, and run as root or allow user namespaces."; exit 1; }
	$(BIN)/python -c "import lexframe_remote as lfr; lfr.LexFrame('smollm2').model"

$(NDIF_ENV)/installed:
	@command -v micromamba >/dev/null || { echo "The test server needs micromamba. Install it: \
	https://mamba.readthedocs.io"; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(NDIF_ENV)) --channel conda-forge \
	    python=3.12 pytorch-cpu=2.13 pip redis-server
	$(NDIF_ENV)/bin/pip install --quiet 'ndif[api,ray]==0.1.2' nnsight==0.8.0 transformers==5.22.2 \
	    ray==2.61.0 'moto[s3]' flask flask-cors
	touch $@
