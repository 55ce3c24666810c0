"""Short files of numbers with one name, which give a guess at the encoding the least to go by."""

import pytest

from tests.graphs.readers.sources import read, rows

FORMS = [
    "name,m,n,k\n{},2,3,4\n",
    "m;n;k;name\r\n2;3;4;{}",
    '"name","m","n","k"\r\n"{}","2","3","4"\r\n,,,\r\n\x1a',
    "|name|m|n|k|\n|-|-|-|-|\n|{}|2|3|4|\n",
    "# coding: cp1251\nname,m,n,k\n{},2,3,4\n",
    "m,n,k,name\n" + "\n" * 9000 + "2,3,4,{}\n",
    "\x1b[1mmatmul\x1b[0m m=2 n=3 k=4 name={}\n",
    '{{"matmul":[{{"name":"{}","m":2,"n":3,"k":4}}]}}',
]
WESTERN = ["a", "é", "café", "Größe", "ÉÉÉÉ", "Ångström", "½", "€", "tête_3"]
OTHERS = ["层", "conv层a", "свёртка", "畳み込み", "합성곱", "ł", "🔥"]
LABEL = "matmul m2 n3 k4 nn fp16"


def texts(name):
    """Of odd and even lengths, as only an even number of bytes can be taken for UTF-16."""
    return [start + form.format(name) for form in FORMS for start in ("", "\n")]


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["unmarked", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_keeps_every_name(saved, encoding, mark):
    for name in WESTERN + OTHERS:
        for text in texts(name):
            assert rows(read(saved((mark + text).encode(encoding)))) == [(name, LABEL, 1)]


@pytest.mark.parametrize("name", WESTERN)
def test_windows_1252_keeps_every_name(saved, name):
    for text in texts(name):
        assert rows(read(saved(text.encode("cp1252")))) == [(name, LABEL, 1)]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("свёртка", "cp1251"), ("Ťuk", "cp1250"), ("über_à", "cp850"), ("卷积层", "gbk"), ("畳み込み", "cp932")],
)
def test_another_code_page_keeps_the_numbers(saved, name, encoding):
    for text in texts(name):
        assert [row[1:] for row in rows(read(saved(text.encode(encoding))))] == [(LABEL, 1)]
