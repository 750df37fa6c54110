import io
import os
import unicodedata

import pypdf
import pytest

from plait.retrieval import FileLoader, LoadError, RetrievalError

TEXT = "Café notes\n\nThe naïve résumé costs €5 — “quoted” text isn’t free.\nSecond line, with Zürich.\n"  # noqa: RUF001


def pdf(*pages, password=None):
    from pypdf.generic import ContentStream, DictionaryObject, NameObject

    def named(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = pypdf.PdfWriter()
    font = named(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page = writer.add_blank_page(300, 300)
        page[NameObject("/Resources")] = named(Font=named(F1=font))
        content = ContentStream(None, writer)
        content.set_data(f"BT /F1 12 Tf 20 200 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password:
        writer.encrypt(password)
    writer.write(data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(encoding) for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
        f"\x1b[1;32m{TEXT}\x1b[0m".encode(),
    ],
    ids=range(10),
)
async def test_a_file_gives_the_same_text_however_it_was_saved(tmp_path, data):
    (tmp_path / "notes.TXT").write_bytes(data)
    [document] = await FileLoader().invoke(tmp_path)
    assert (document.text, document.source) == (TEXT, str(tmp_path / "notes.TXT"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("It’s 5 £", "utf-8"),  # noqa: RUF001
        ("Größe der Tür", "cp1252"),
        ("Привет, как дела? Это простой текст.", "cp1251"),
        ("返品は三十日以内に受け付けます。", "shift_jis"),
        ("plain words " * 50_000 + "é", "utf-8"),
        ('Old pages say <meta charset="iso-8859-1">, which spoils a café.', "utf-8"),
    ],
    ids=range(6),
)
async def test_text_that_is_easily_misread(tmp_path, text, encoding):
    (tmp_path / "a.md").write_bytes(text.encode(encoding))
    [document] = await FileLoader().invoke(tmp_path / "a.md")
    assert document.text == text


async def test_a_pdf_gives_a_document_for_each_page_with_text(tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf("First page", "", "Third page"))
    documents = await FileLoader().invoke(tmp_path)
    assert [(each.text, each.metadata) for each in documents] == [
        ("First page", {"page": 1}),
        ("Third page", {"page": 3}),
    ]


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("photo.txt", b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 4, "not text"),
        ("cut.pdf", pdf("Hello")[:200], "cannot be read as a PDF"),
        ("scan.pdf", pdf(""), "OCR"),
        ("locked.pdf", pdf("Hello", password="secret"), "password"),
        ("huge.md", b"word " * 2000, "raise max_bytes"),
    ],
    ids=range(5),
)
async def test_a_file_that_cannot_be_read_is_named_and_the_others_load(tmp_path, caplog, name, data, reason):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "z.md").write_text("good")
    assert [each.text for each in await FileLoader(max_bytes=5000).invoke(tmp_path)] == ["good"]
    [warning] = [record.getMessage() for record in caplog.records if record.name == "plait.retrieval"]
    assert name in warning and reason in warning


async def test_empty_hidden_and_other_files_are_passed_over(tmp_path, caplog):
    folder = tmp_path / ".a hidden root is fine"
    for name in ["a/b/deep.md", ".git/notes.md", ".draft.md", "photo.png"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "empty.md").touch()
    (folder / "empty.pdf").touch()
    (folder / "blank.md").write_text("\ufeff \n\n")
    assert [each.text for each in await FileLoader().invoke(folder)] == ["a/b/deep.md"]
    assert not caplog.records


async def test_links_never_loop_or_lead_out_of_the_folder(tmp_path, caplog):
    (docs := tmp_path / "docs").mkdir()
    (tmp_path / "private.md").write_text("private")
    (docs / ".target").write_text("inside")
    links = {"in.md": ".target", "again": ".", "self.md": "self.md", "dangling.md": "nowhere", "up": ".."}
    for name, target in (links | {"out.md": "../private.md"}).items():
        (docs / name).symlink_to(target)
    os.mkfifo(docs / "pipe.md")
    assert [each.text for each in await FileLoader().invoke(docs)] == ["inside"]
    named = [os.path.basename(record.args[0]) for record in caplog.records]  # noqa: PTH119
    assert named == ["dangling.md", "out.md", "pipe.md", "self.md", "up"]


@pytest.mark.parametrize("location", ["no such folder", "", "a\0b"])
async def test_a_location_that_does_not_exist_is_an_error(location):
    with pytest.raises(RetrievalError, match="name a file or a folder") as caught:
        await FileLoader().invoke(location)
    assert not isinstance(caught.value, LoadError)
