import bz2
import functools
import gzip
import io
import lzma
import os
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest

from jaxmc._numerics.devices import host_bytes
from jaxmc.data import text
from jaxmc.data.files import read_file
from jaxmc.data.options import ReadOptions
from jaxmc.data.tables import body, delimited, table

V1, V2 = "5:cpu:/a\n4:memory:/job/step\n0::/\n", "0::/job/step\n"


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        (V2, {"job/step/memory.max": 3000, "job/memory.max": 5000}, 3000),
        (V2, {"job/step/memory.max": "max", "job/memory.max": 5000}, 5000),
        (V2, {"memory.max": 4000, "other/memory.max": 1}, 4000),
        (V2, {"job/step/memory.max": "max"}, None),
        (V1, {"memory/job/memory.limit_in_bytes": 2000}, 2000),
        (V1, {"memory/memory.limit_in_bytes": 6000}, 6000),
        (V1, {"memory/job/step/memory.limit_in_bytes": 2**63 - 4096}, None),
        (None, {}, None),
    ],
)
def test_the_tightest_limit_of_a_cgroup_is_the_memory(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in files.items()}
    for name, content in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert host_bytes(tmp_path) == (limit or physical)


def set_memory(monkeypatch, size):
    monkeypatch.setattr(os, "sysconf", {"SC_PAGE_SIZE": 1, "SC_PHYS_PAGES": int(size)}.get)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def zipped(*names):
    def compress(content):
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                archive.writestr(name, content)
        return file.getvalue()

    return compress


@pytest.mark.parametrize(
    "compress",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        zipped("a.csv"),
        zipped("X.npy"),
        zipped("xl/workbook.xml", "xl/sheet.xml"),
    ],
    ids=["gz", "bz2", "xz", "zip", "npz", "xlsx"],
)
def test_a_file_that_expands_past_memory_is_refused(read_as, monkeypatch, compress):
    content = compress(bytes(2**21))
    set_memory(monkeypatch, 10**7)
    with pytest.raises(
        ValueError, match=r"over the limit of 0\.002 GB, which is 1/5 of the memory"
    ):
        read_as(content)


def test_the_start_of_a_stream_shows_that_it_is_too_large(read_as, monkeypatch):
    content = gzip.compress(bytes(2**20)) * 4000
    set_memory(monkeypatch, 10**10)
    monkeypatch.setattr(text, "_SAMPLE_BYTES", 2**22)

    def refuse():
        with pytest.raises(ValueError, match="over the limit of 2 GB"):
            read_as(content)

    assert peak_bytes(refuse) < 2**25


def test_parquet_is_judged_by_its_cells(read_as, monkeypatch):
    content = pd.DataFrame(np.zeros((10**5, 5)), columns=list("abcdy")).to_parquet()
    set_memory(monkeypatch, 10**7)
    with pytest.raises(ValueError, match="its 100,000 rows would need"):
        read_as(content)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ("{n},5.1,3.5,類{k}", {}),
        ("0,255,0,17," * 10 + "{k}", {}),
        ("5.125,3.125,{k}.5,green,{k}", {"categorical": [4]}),
    ],
)
def test_a_table_takes_five_times_its_size_and_what_the_guard_expects(
    tmp_path, monkeypatch, row, options
):
    rows = (row.format(n=n, k=n % 3) for n in range(400_000 // len(row)))
    (path := tmp_path / "rows.csv").write_text("\n".join(rows), encoding="utf-8")
    # Blocks are as small beside this file as they are beside a large one.
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 2**13)
    monkeypatch.setattr(body, "_STEP_CELLS", 2**10)
    monkeypatch.setattr(table, "HEAD_ROWS", 40)
    read = functools.partial(read_file, path, ReadOptions(**options))
    read()
    peak = peak_bytes(read)
    assert peak < 5 * path.stat().st_size
    set_memory(monkeypatch, peak)
    with pytest.raises(ValueError, match=r"memory|would need"):
        read()
