import runpy

import mindspore
import pytest
from support.pages import PAGES, blocks, is_mindspores

SNIPPETS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
    if is_mindspores(code)
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippets_run(name, tmp_path, monkeypatch):
    """From a file, since MindSpore compiles a function from its source."""
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "snippet.py").write_text(SNIPPETS[name], encoding="utf-8")
    try:
        names = runpy.run_path(str(script))
        for opened in {"mon", "debugger", "dbg"} & names.keys():
            names[opened].close()
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    assert [path for path in tmp_path.glob("*/**/*") if path.suffix in (".csv", ".json")]
