# examples/maxtext, in an environment of its own: MaxText needs a newer Python and JAX than .venv has.
MAXTEXT_PY := $(CURDIR)/.venv-maxtext/bin/python

.PHONY: maxtext install-maxtext lock-maxtext

.venv-maxtext/synced: requirements/maxtext.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$(tools/find-python 12)" .venv-maxtext
	$(UV) pip sync --quiet --python $(MAXTEXT_PY) $<
	touch $@

install-maxtext: wheel .venv-maxtext/synced
	$(UV) pip install --quiet --python $(MAXTEXT_PY) --no-deps --reinstall dist/moeway-*.whl

maxtext: install-maxtext ## Train tiny Mixtral and DeepSeek models in MaxText, with moeway and without
	$(MAXTEXT_PY) examples/maxtext/compare.py $(ARGS)

lock: lock-maxtext

lock-maxtext: | $(UV)
	$(LOCK) --python-version 3.12 requirements/maxtext.in -o requirements/maxtext.txt
