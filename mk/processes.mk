# The long runs of the verbs across processes.
.PHONY: test-processes soak-verbs

test-processes: install ## Run the whole contract suite in 2x1, 4x1 and 2x2 processes and devices
	MOEWAY_TEST_FULL=1 $(PY) -m pytest --timeout 1800 -o faulthandler_timeout=0 \
		tests/processes/test_verbs.py -k contract

soak-verbs: install ## Run long rounds of the verbs across processes, and 200 kills or stops at random moments
	MOEWAY_TEST_ROUNDS=10000 MOEWAY_TEST_OVERLAPPING_ROUNDS=100000 MOEWAY_TEST_TRIALS=200 \
		$(PY) -m pytest --timeout 2400 -o faulthandler_timeout=0 -s \
		tests/processes -k "stamped or overlap or every_survivor" $(ARGS)
