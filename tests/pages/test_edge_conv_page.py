import csv

from torchbook.recipes.models.edge_conv import Grid, GridNet, make_report_table


def test_parameters_take_effect(run_page, tmp_path):
    def kept(_):
        return {f.name for f in tmp_path.glob("edge_conv/*")} == {"edge_conv.pt", "edge_conv.onnx"}

    (data := tmp_path / "我的 tables").mkdir()
    tables = [make_report_table(number, held_out=True) for number in (1, 2, 3)]
    for words in tables:
        with (data / f"{words.name}.csv").open("w", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["text", "x1", "y1", "x2", "y2", "row", "column", "rowspan", "colspan"])
            for text, box, cell in zip(words.texts, words.boxes, words.cells, strict=True):
                rows.writerow(
                    [text, *box.tolist(), *cell[:2].tolist(), *(cell[2:] - cell[:2]).tolist()]
                )
        words.image.save(data / f"{words.name}.png")

    run_page(
        "edge_conv",
        data=(str(data), "on 2 of your tables"),
        table=(31, "Table 31:"),
        test_size=(20, "F1 on 20 tables"),
        k=(12, "with k = 12"),
        steps=(3, "after 3 steps"),
        use_trained=(True, "trained here"),
        output_dir=(str(tmp_path), kept),
    )
    written = (tmp_path / "edge_conv_own/table.csv").read_text("utf-8-sig").splitlines()
    assert list(csv.reader(written))[-1] == Grid.of(tables[0]).rows()[-1]
    assert GridNet.load(tmp_path / "edge_conv_own/edge_conv_grids.pt").read(tables[1]).cells
