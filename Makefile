ENV := .conda
BIN := $(ENV)/bin
READY := $(ENV)/.ready
# Not the environment's own Python, which a rebuild deletes.
PYTHON ?= $(firstword $(filter-out $(abspath $(BIN))/%,$(wildcard $(subst :,/python3 ,$(PATH):))))

.PHONY: env test lint demo bench check-gpu bench-scale ablation

env: $(READY)

$(READY): .python-version setup.py tools/create_env.py tools/detectron2_compat.py
	$(PYTHON) tools/create_env.py "$(ENV)"
	touch "$@"

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

test: lint
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest --numprocesses 2 --dist worksteal

demo: env
	"$(BIN)/accurate-rcnn" demo

bench: env
	"$(BIN)/python" -m benchmarks.speed $(ARGS)

check-gpu: env
	"$(BIN)/python" -m benchmarks.check_gpu $(ARGS)

bench-scale: env
	"$(BIN)/python" -m benchmarks.scale

ablation: env
	"$(BIN)/python" -m benchmarks.ablation --data "$$DATA" $(ARGS)
