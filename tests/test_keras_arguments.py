"""Walking the containers in which a script keeps its arrays."""

import functools

from tfmem.keras_arguments import flatten


def test_leaves_come_in_order_and_as_often_as_they_are_held():
    row = {"a": [1, 2], "b": "text"}
    assert flatten([row, (), (None, row)]) == [1, 2, "text", None, 1, 2, "text"]
    assert flatten(3) == [3]


def test_containers_that_all_hold_each_other_are_opened_once():
    nodes = [{"number": number} for number in range(50)]
    for node in nodes:
        node["neighbours"] = list(nodes)
    assert flatten(nodes) == list(range(50))


def test_a_chain_may_be_deeper_than_pythons_stack():
    chain = functools.reduce(lambda rest, number: [rest, number], range(5000), [])
    assert flatten(chain) == list(range(5000))
