"""Text files in old encodings are read rightly, or refused."""

import pytest

from uqkernels.errors import InputError
from uqkernels.files.decoding import read_text

OTHER_ALPHABETS = {
    "cp1251": "Москва",
    "cp1253": "Αθήνα",
    "gbk": "北京",
    "euc_kr": "서울",
    "shift_jis": "合計はいくら、東京",
}


@pytest.mark.parametrize(("encoding", "word"), OTHER_ALPHABETS.items())
def test_another_alphabet_is_refused_unless_it_is_unicode(tmp_path, encoding, word):
    path, text = tmp_path / "table.csv", f"image,answer\na.png,{word}\n"
    path.write_text(text, encoding)
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_text(path)
    for unicode in ("utf-8", "utf-16"):
        path.write_text(text, unicode)
        assert read_text(path) == text


@pytest.mark.parametrize("text", ["", "plain", "ÄÖÜ Größe", "«été» ¿Qué? ação", "þýðing jäääär", "25°C ½ € ····"])
def test_windows_1252_is_read(tmp_path, text):
    (path := tmp_path / "table.csv").write_text(text, "cp1252")
    assert read_text(path) == text
