"""Small eager results are real on the simulated card."""


def scalar_results():
    import tensorflow as tf

    from tfmem.worker.backends.tensorflow.values import eager

    eager.install()
    results = []
    for value in (2.5, 2.5, 3.5):
        x = tf.constant(value) + 0
        results.append(
            [
                float(x**2),
                float(x - 1),
                float(1 - x),
                float(tf.nn.leaky_relu(-x, alpha=0.5)),
                float(tf.nn.leaky_relu(-x, alpha=0.25)),
                float(tf.cast(tf.cast(x, tf.int64), tf.float32)),
            ]
        )
    draws = {float(tf.random.uniform([], seed=1)) for _ in range(4)}
    return results, len(draws), eager.is_real(tf.random.uniform([]))


def test_a_scalar_result_is_reused_only_for_the_same_op_attributes_and_values(on_card):
    (first, again, other), draws, unseeded_is_real = on_card(scalar_results)
    assert first == again == [6.25, 1.5, -1.5, -1.25, -0.625, 2]
    assert other == [12.25, 2.5, -2.5, -1.75, -0.875, 3]
    assert draws == 4
    assert not unseeded_is_real
