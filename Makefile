# Everything is installed into .local/. docs/development.md describes the targets.

# The first Python 3.11 or 3.12 on PATH. If there is none, the tools say so.
ifndef PYTHON
PYTHON := $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$python && exit; done; echo python3)
endif
NODES ?= 3

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help demo demo-stop lab lab-down lab-reset check test test-long test-gpu coverage bench format install lock clean

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1 /p' Makefile | while read -r target text; do printf 'make %-10s %s\n' "$$target" "$$text"; done

demo: ## Deploy a real vLLM on this machine, without root, and ask it a question (VLLM=current)
	@$(PYTHON) -m tools.demo start

demo-stop: ## Stop the demo's server
	@$(PYTHON) -m tools.demo stop

lab: ## Boot test nodes with systemd and sshd (root; NODES=3)
	@$(PYTHON) -m tools.lab up --nodes $(NODES)

lab-reset: ## Boot every node from a pristine disk (root)
	@$(PYTHON) -m tools.lab reset

lab-down: ## Remove the lab, also after a crash (root)
	@$(PYTHON) -m tools.lab down

check: ## The quick loop: ruff, mypy and the quick tests
	@$(PYTHON) -m tools.suite ruff mypy quick

test: ## Every linter and test, or those in STAGES
	@$(PYTHON) -m tools.suite $(STAGES)

test-long: ## Long acceptance runs, which are no part of make test
	@$(PYTHON) -m tools.suite --serial integration-long long molecule-default-long molecule-systemd-long molecule-current molecule-fleet molecule-image

test-gpu: ## The tests that need a GPU (GPU_PYTHON: an interpreter whose torch sees one)
	@$(PYTHON) -m tools.suite gpu

coverage: ## Which lines of plugins/ the unit and integration tests, or STAGES, reach
	@$(PYTHON) -m tools.suite --coverage $(or $(STAGES),integration unit)

bench: ## Speed and scale on a fresh lab (root; BENCH="--help")
	@$(PYTHON) -m benchmarks.fleet $(BENCH)

format: ## Format the Python, and apply ruff's fixes
	@$(PYTHON) -m tools.install controller
	.local/venv/bin/ruff format
	.local/venv/bin/ruff check --fix

install: ## Only install the environments
	@$(PYTHON) -m tools.install controller vendor-tests

lock: ## Resolve the locks again
	@$(PYTHON) -m tools.lock $(basename $(notdir $(wildcard locks/*.in)))
	@$(PYTHON) -m tools.lock_runtime $(basename $(notdir $(wildcard locks/runtimes/*.in)))

clean: demo-stop ## Stop the demo and the lab, and delete .local/
	@if [ -d .local/lab ]; then $(PYTHON) -m tools.lab down; fi
	rm -rf .local
