import numpy as np
import pytest
from sklearn import datasets

from jaxmc.data import bundled


@pytest.mark.parametrize("name", bundled.NAMES)
@pytest.mark.parametrize("file", [None, "moved.csv", "breast_cancer.csv"])
def test_equals_scikit_learn_even_if_its_files_change(monkeypatch, name, file):
    if file is not None:
        monkeypatch.setitem(bundled._FILES, name, (file, *bundled._FILES[name][1:]))
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    data = bundled.load_bundled(name)
    np.testing.assert_array_equal(data.x.toarray(), x)
    assert data.labels == y.tolist()
