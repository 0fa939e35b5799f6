PYTHON ?= python3
BIN := .venv/bin

.PHONY: report test test-slow lint ascend-compiler browser catalogue reference-runs stacks tiles

report: .venv/installed
	$(BIN)/harness run

test:
	$(MAKE) --jobs 4 lint ascend-compiler browser catalogue
	$(BIN)/pytest -n 2 --maxschedchunk 1 -m "not slow"

# These would take CI past its time limit. Run them before a release.
test-slow: ascend-compiler catalogue
	$(BIN)/pytest -n 2 --maxschedchunk 1 -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# The tests would build it, but here that overlaps the downloads.
catalogue: .venv/installed
	$(BIN)/harness ops --op aten::abs > /dev/null

# Outside CI, the tests that need these two skip if they are missing.
ascend-compiler: .venv/installed
	$(BIN)/harness compile --vendor ascend --setup || test -z "$$CI"

browser:
	test -z "$$CI" || command -v chromium \
		|| (apt-get update -qq && apt-get install -qq --no-install-recommends chromium > /dev/null)

# A torch and a Triton that $(PYTHON) already has may be a vendor's, so they are used as they are.
.venv/installed: pyproject.toml constraints.txt
	@echo "Installing into .venv"
	@if $(PYTHON) -c 'import importlib.util as u; exit(not (u.find_spec("torch") and u.find_spec("triton")))' \
		&& test "$$($(PYTHON) -c 'import sys; print(sys.prefix)')" != "$(CURDIR)/.venv"; then \
		$(PYTHON) -m venv .venv \
		&& $(PYTHON) -c 'import site; print(*(f"import site; site.addsitedir({p!r})" for p in site.getsitepackages() + [site.getusersitepackages()]), sep="\n")' \
			> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/vendor-stack.pth" \
		&& $(BIN)/pip list --format=freeze | grep -iE '^(torch|triton|numpy)[^=]*==' > .venv/keep.txt \
		&& $(BIN)/pip install --quiet --no-compile --constraint .venv/keep.txt --editable '.[dev]'; \
	else \
		$(PYTHON) -m venv .venv && $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[triton,dev]'; \
	fi
	@# pip would compile on one core, and packages' own tests too. Like pip, ignore files that fail.
	@$(BIN)/python -m compileall -qq -j 0 -x '/(tests?|rllib|testing/_internal)/' .venv/lib || true
	touch $@

reference-runs: ascend-compiler
	$(BIN)/python -m harness.runs.results.reference

# Tunes the table that ships with `ops`, on this GPU. If it is stopped, run it again to go on.
tiles: .venv/installed
	TRITON_OP_HARNESS_PLANS=$(CURDIR)/results/tiles $(BIN)/harness tune --candidates 5
	mv results/tiles/*.json ops/tiles.json

# The verdict tests on the oldest and the newest stack. Each takes several GB.
stack-oldest := torch==2.7.1 numpy==1.26.4 triton==3.4.0
stack-newest := torch numpy triton
VERDICT_TESTS := $(addprefix tests/judging/test_,verdicts.py shadows.py gradients.py) \
	$(addprefix tests/devices/test_,interpreter.py default_device.py libraries.py)

stacks: stack-oldest stack-newest

stack-%:
	$(PYTHON) -m venv .stacks/$*
	.stacks/$*/bin/pip install --quiet --upgrade $(wordlist 1,2,$($@)) pytest-xdist --editable .
	.stacks/$*/bin/pip install --quiet --upgrade --no-deps $(word 3,$($@))
	.stacks/$*/bin/pytest -n 2 $(VERDICT_TESTS)
