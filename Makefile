# Each target installs what it needs into .venv, on the Python that .python-version names.
VENV ?= .venv
BIN := $(VENV)/bin
# uv finds or downloads that Python. Without uv on the PATH, a private copy is installed.
UV := $(or $(shell command -v uv),.tools/bin/uv)
PHOTO ?= examples/basketball.jpg
# $(value) keeps a dollar sign in the file name.
override PHOTO := $(value PHOTO)
export PHOTO DATA

.PHONY: demo test test-slow lint lock weights fast-weights paper-weights

demo: $(VENV)/.base
	@$(BIN)/relscene predict --draw demo --overwrite -- "$$PHOTO"
	@echo "The picture is in demo/" >&2

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins every library at its latest release.
lock: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --group dev --no-header \
		--no-annotate pyproject.toml --output-file requirements.lock

# Remakes the shipped models from their recipes. docs/training.md describes the DATA directory.
# A stamp file in runs/ marks each finished step, so the same command resumes.
weights: runs/verifier.fitted runs/accurate.shipped
	$(MAKE) fast-weights paper-weights

# The fast model, distilled from the shipped TEACHER: default, or accurate in twice the time.
TEACHER ?= default
fast-weights: runs/fast.shipped

# The five papers' models, over the shipped default model's detector.
paper-weights: $(patsubst %,runs/%.shipped,freq easg motifs rrm sgtr ssas)

.NOTPARALLEL:
DERIVED = "$${DATA:?set DATA to the data directory}/derived"
# Labeling and training use this many processes. Divide the cores among them with OMP_NUM_THREADS.
PROCESS_COUNT ?= 1
LABEL = printf '%s\0' $(DERIVED)/$(1)/*.jsonl | xargs -0 -n 1 -P $(PROCESS_COUNT) $(BIN)/python
TRAIN = test -f runs/$(1)/model.safetensors \
	|| $(BIN)/torchrun --standalone --nproc-per-node $(PROCESS_COUNT) -m relscene \
	train $(1) --data "$$DATA" --out runs/$(1) $(TRAIN_OPTIONS)
SHIP = $(BIN)/python scripts/ship.py runs/$(1) && $(BIN)/python scripts/build_graphs.py --missing $(1)

runs/labels.converted: | $(VENV)/.dev
	$(BIN)/python scripts/convert_labels.py "$$DATA" $(DERIVED)
	mkdir -p runs && touch $@

runs/objects.labeled: | runs/labels.converted
	$(call LABEL,annotated) scripts/label_objects.py $(DERIVED)/objects
	touch $@

runs/default.shipped: | runs/objects.labeled
	$(call TRAIN,default)
	$(BIN)/python scripts/fit_calibration.py runs/default/model.safetensors "$$DATA"
	$(call SHIP,default)
	touch $@

runs/verifier.fitted: | runs/default.shipped
	$(BIN)/python scripts/fit_verifier.py "$$DATA"
	touch $@

runs/fast.shipped: | runs/objects.labeled
	$(call LABEL,objects) scripts/label_with_teacher.py $(TEACHER) $(DERIVED)/teacher
	$(call TRAIN,fast)
	$(BIN)/python scripts/fit_calibration.py runs/fast/model.safetensors "$$DATA"
	$(call SHIP,fast)
	touch $@

runs/relations.labeled: | runs/labels.converted
	$(call LABEL,closed) scripts/label_relations.py $(DERIVED)/relations
	touch $@

runs/accurate.shipped: | runs/default.shipped
runs/rrm.shipped runs/sgtr.shipped: | runs/freq.shipped
runs/rrm.shipped runs/sgtr.shipped runs/ssas.shipped: | runs/relations.labeled
runs/%.shipped: | runs/labels.converted
	$(call TRAIN,$*)
	$(call SHIP,$*)
	touch $@

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/python -m pip install --quiet uv

$(VENV)/.python: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed --python "$$(cat .python-version)" $(VENV)
	touch $@

INSTALL = $(UV) pip install --quiet --compile-bytecode --python $(VENV) --constraints requirements.lock --editable .

$(VENV)/.base: pyproject.toml requirements.lock $(VENV)/.python
	$(INSTALL)
	touch $@

$(VENV)/.dev: pyproject.toml requirements.lock $(VENV)/.python
	$(INSTALL) --requirements pyproject.toml --all-extras --group dev
	touch $@
