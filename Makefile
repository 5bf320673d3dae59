PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard protos/fr_agent/wire/v1/*.proto)
PROTOC := .venv-protoc/bin/python -W ignore -m grpc_tools.protoc -I protos
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test lint protos check-protos benchmarks newest-torch tools

demo: .venv/ready
	$(BIN)/fr-agent demo

test: .venv/ready-dev
	$(BIN)/pytest

lint: .venv/ready-dev check-protos
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	buf lint protos

benchmarks: .venv/ready-dev
	$(BIN)/python -m benchmarks

protos: .venv-protoc/ready
	$(PROTOC) --python_out=. --pyi_out=. $(PROTOS)

check-protos: .venv-protoc/ready
	rm -rf build/protos && mkdir -p build/protos
	$(PROTOC) --python_out=build/protos --pyi_out=build/protos $(PROTOS)
	diff -r -x __init__.py -x __pycache__ build/protos/fr_agent/wire/v1 fr_agent/wire/v1

newest-torch: .venv-newest/ready

tools:
	micromamba create -q -y -p $(CURDIR)/.tools -c conda-forge \
		buf etcd grpcurl jaeger-all-in-one kubernetes-server kustomize

.venv/ready: pyproject.toml requirements/torch.txt $(wildcard fr_agent/hook/native/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements/torch.txt -e .
	touch $@

.venv/ready-dev: .venv/ready
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-newest/ready: requirements/newest-torch.txt
.venv-protoc/ready: requirements/protoc.txt
.venv-newest/ready .venv-protoc/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@
