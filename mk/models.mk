# The whole contract suite on the XLA back end, and the examples with models.
.PHONY: test-xla granite granite-compare granite-quantize train

test-xla: install ## Run all of tests/contract on backend="xla", dense and then ragged
	MOEWAY_TEST_BACKEND=xla $(PY) -m pytest tests/contract $(ARGS)
	MOEWAY_TEST_BACKEND=xla $(PY) -m pytest tests/contract -p xla_backend.stand_in $(ARGS)

granite: install ## Generate text with a real MoE model on 4 ranks; it downloads 2.7 GB
	$(PY) examples/granite/generate.py $(ARGS)

granite-compare: install ## Check that model against a dense run, and time both
	$(PY) examples/granite/compare.py $(ARGS)

granite-quantize: install ## Measure that model with its experts in 8 bits
	$(PY) examples/granite/quantize.py $(ARGS)

train: install ## Train a small MoE model on a data x expert mesh, beside a dense copy
	$(PY) examples/train/train.py $(ARGS)
