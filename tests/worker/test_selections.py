"""Which arrays a script's source shows to have a size that rests on its results."""

import ast

import pytest

from tfmem.worker.script.selections import sized_by_results

# In each, `p` holds results, and the last line is the one that uses the card.
SIZED = [
    "model(x[p > 0.9])",
    "keep = p.max(1) > 0.9\nmodel(x[keep & (y == 1)])",
    "model(x[~np.logical_or(p < 0.1, p > 0.9)])",
    "rows = np.where(p > 0.9)\nnet(x[rows[0]])",
    "rows, _ = np.nonzero(p)\nself.model(x[rows, :])",
    "classifier = build()\nclassifier(np.concatenate([x, pool[p.argmax(1) == 3]]))",
    "k = int(np.sum(p > 0.1))\ntf.ones((k, 1000))",
    "k = int(p.sum())\nmodel.train_on_batch(x[:k], y[:k])",
    "torch.zeros(len(x[p > 0]), 9, device='cuda')",
    "torch.from_numpy(x[p > 0.5]).cuda()",
    "model(np.array([a for a, b in zip(x, p) if b > 0.5]))",
    "kept = []\nfor i in range(9):\n if p[i] > 0.5:\n  kept.append(x[i])\njnp.stack(kept)",
    "sure = x[p > 0.9]\nfor i in range(0, len(sure), 9000):\n model(sure[i : i + 9000])",
    "def sure(a, b):\n return a[b > 0.9]\nmodel(sure(x, b=p))",
    "sure = x[p > 0.9]\nlabel(sure)\ndef label(batch):\n return model(batch)",
    "sure = x[p > 0.9]\nif small:\n sure = x\nmodel(sure)",
    "for _ in range(3):\n later = x\n x = pool[p > 0.9]\n model(later)",
    "d = {'a': x[p > 0.9]}\nmodel(d['a'])",
    "df['s'] = p\nmodel(df[df.s > 0.9].values)",
    "step(x[np.any(p > 0.9, axis=1)])\ndef step(a, encoder):\n return encoder(a)",
    "class A:\n def a(self):\n  self.s = x[p.gt(0.9)]\n def b(self):\n  self.model(self.s)",
    "if (s := x[p.astype(bool)]).size:\n model.apply(w, s)",
    "k = []\nfor a, b in zip(x, p):\n if b == 1:\n  continue\n k += [a]\nmodel(np.array(k))",
    "model(np.random.normal(size=(int(p.sum()), 8)))",
    "model.predict(x, batch_size=len(x[p > 0.9]))",
]
NOT_SIZED = [
    "plt.imshow(x[p.argmax(1) != y][0])",
    "model(x[p.argmax(1) != y][0][None])",
    "model.fit(x[p > 0.9], batch_size=32)",
    "model(x[y == 1])",
    "model(x[np.argsort(p)[:10]])",
    "i = np.argmax(p)\nmodel(x[i : i + 1])",
    "model(np.where(p > 0.5, 1, 0))",
    "model((p > 0.5).astype('float32'))",
    "model(np.zeros(p.shape), np.ones(len(p)), np.ones(np.shape(p)))",
    "model(np.repeat(p, 3), np.full(9, p[0]))",
    "tf.constant(x[p > 0.5].mean())",
    "tf.summary.histogram('sure', x[p > 0.5])",
    "tokens.append(np.argmax(p))\nmodel(np.array(tokens))",
    "model(np.random.normal(p, 1), x[np.argmax(p > 0.5)])",
    "df[p > 0.5].apply(print)",
    "x = x[p > 0.5]\nx = load()\nmodel(x)",
    "x = x[p > 0.5]\ndef step(x):\n return model(x)",
    "def again(a):\n return again(a)\nmodel(again(p))",
]


@pytest.mark.parametrize("code", [*SIZED, *NOT_SIZED])
def test_a_size_is_followed_from_the_line_that_took_a_result(code):
    source = f"p = results()\n{code}"
    found = sized_by_results({"train.py": ast.parse(source)}, {("train.py", 1)})
    assert found == ([("train.py", len(source.splitlines()))] if code in SIZED else [])
    assert not sized_by_results({"train.py": ast.parse(source)}, set())


def test_it_is_followed_from_one_file_or_cell_to_the_next():
    cells = {"one": "sure = x[model.predict(x) > 0.9]", "two": "model(sure)"}
    trees = {name: ast.parse(code) for name, code in cells.items()}
    assert sized_by_results(trees, {("one", 1)}) == [("two", 1)]
