"""An exchange between processes is under way while the work beside it runs."""

import jax
import numpy as np

import moeway
from support import harness, launch, model


def each_side_waits_for_the_other():
    """The second process joins the dispatch only once the first is in its work, and that work ends
    only once the dispatch has. Either order of the two, one after the other, would never end."""

    def work(x):
        if jax.process_index() == 0:
            harness.all_gather("the work has begun")
            harness.all_gather("the rows have arrived")
        return x

    def send(x, routing):
        return moeway.dispatch(x, routing, meanwhile=lambda: jax.pure_callback(work, x, x))

    x, ids, _, _ = model.operands(0, hidden=256)
    route = harness.Program(lambda ids: harness.route(ids, num_experts=4))
    routing = jax.block_until_ready(route.jitted(*route.put(ids)))
    program = harness.Program(send, check_vma=False)
    if jax.process_index() == 1:
        harness.all_gather("the work has begun")
    results = jax.block_until_ready(program.jitted(*program.put(x, routing)))
    if jax.process_index() == 1:
        harness.all_gather("the rows have arrived")
    (rows, same), source = harness.fetch((results, routing.source))
    np.testing.assert_array_equal(rows, np.where(source[:, None] >= 0, x[source], 0))
    np.testing.assert_array_equal(same, x)


def test_the_work_and_the_exchange_are_under_way_at_once():
    launch.run(each_side_waits_for_the_other, processes=2)
